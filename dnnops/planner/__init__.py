"""Layouts, window geometry and the choice between kernels. Pure Python: nothing here needs a compiler."""
