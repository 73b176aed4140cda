"""The chapters' widgets, each in a folder of its own."""
