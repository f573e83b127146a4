"""`run_script`, which runs Python that the model wrote, with the agent's tools as its functions.

- `tool.py`: the tool, and its description.
- `signatures.py`: writes each tool as a Python function, for that description.
- `interpreters.py`: starts the program in `host.py`, and talks to it.
- `host.py`: a separate program that runs scripts in Monty, a sandboxed interpreter.

`_run/script.py` runs the calls that a script makes, and resumes it.
"""
