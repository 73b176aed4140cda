"""The course: the grader, the exercises, the cards and the chapters' figures."""
