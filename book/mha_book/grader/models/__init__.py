"""Steps that several exercises' models share, each with switches for its mistakes."""
