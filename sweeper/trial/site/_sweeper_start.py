"""Starts one of sweeper's programs. With `-m`, Python 3.10 would let the project's files hide the standard library."""

import runpy

if __name__ == "__main__":
    runpy.run_module("sweeper.programs", run_name="__main__", alter_sys=True)
