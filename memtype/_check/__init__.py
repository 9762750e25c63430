"""`memtype run --check`: finds registrations that outlast their pages, in an unchanged program.

- startup/sitecustomize.py runs in every Python process, and waits for a library that registers.
- `libraries` then wraps that library's calls: see `nixl`, `mooncake`, `verbs` and `pins`.
- The wrappers tell `owners`, which guard each registration's `pages` and decide if it is stale.
- The process's `ledger` holds the owners, and reports what they find.

The checker only watches. No wrapper changes an argument or a result, raises, or keeps a buffer
alive.
"""
