import runpy
import sys

del sys.argv[0]  # Ray passes its own script, and the arguments for that.
runpy.run_path(sys.argv[0], run_name="__main__")
