import sys

from tests.rigs import python_of

print(python_of(sys.argv[1]))
