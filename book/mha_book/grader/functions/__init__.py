"""Exercises that ask for a function, in NumPy or in PyTorch.

exercise      the class to subclass, and the order of a diagnosis
base          how its solution is called, and what an exercise may override
diagnosis     find the fewest switches of the model that reproduce the results
experiments   if none do, find the step that is wrong
gradients     hold autograd's against the model's finite differences
"""
