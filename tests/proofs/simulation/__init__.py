"""Random lives of an application, judged by a ledger of what really happened.

`model.py` invents the work, `application.py` has the tools, the agents and the store, and `case.py`
plays the people and the accidents. `ledger.py` holds the rules. All of it uses public names only.

`python -m tests.proofs.simulation FIRST_SEED COUNT` runs cases, and counts what they reached. With
a count of 1 it tells that case's story.
"""
