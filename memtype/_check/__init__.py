"""`memtype run --check`: finds registrations that outlast their pages, in an unchanged program.

- startup/sitecustomize.py runs in every Python process, and waits for the import of a library that
  registers memory.
- `libraries` then wraps that library's calls: see `nixl`, `mooncake`, `verbs` and `pins`.
- The wrappers report to `owners`, which decides whether a registration is stale. `pages` guards the
  pages under each registration.
- The process's `ledger` holds the owners, and reports what they find.

The checker only watches. No wrapper changes an argument or a result, raises, or keeps a buffer
alive.
"""
