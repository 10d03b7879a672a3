"""The CPU provider's operators, a file for each family. The registry finds a new file by itself.

An operator never writes to an input unless that is `spare`, and may return a view of one. The program converts each
tensor that it returns to the output's element type, so a numpy scalar or a wider array will do. The marks `widens`,
`specializes` and `fresh` are optional, and each is explained where it is defined.
"""
