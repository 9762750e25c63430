"""The peer's end of the updates: one owner's keys, loaded into a NIXL agent.

NIXL drops keys only by disconnecting, which breaks every transfer with that owner. So withdrawn
keys stay loaded until many have built up and no transfer is under way.
"""

import os
import weakref
from collections.abc import Set
from typing import Any, Self

from registry import Leases, RegistrationError, _manifest
from registry._batch import column
from registry.registrars._nixl.backends import is_from_nixl
from registry.registrars._nixl.messages import UPDATE, Heard, News, Rows, decode_update
from registry.registrars._nixl.registrar import require_valid

ASK_AGAIN = "Ask the owner for a new update, and give it this peer's `heard`."

# An agent has one table of keys for each remote agent, so only one NixlPeer may manage that table.
_connected: "weakref.WeakValueDictionary[tuple[int, str], NixlPeer]" = weakref.WeakValueDictionary()


class _Transfers:
    """The transfers that may be under way, each known by the keys that its update offered.

    A transfer with a local batch counts as under way until that batch is released. A transfer
    without a local batch counts until its keys are withdrawn, because an owner holds its leases
    until the peer has finished. If a batch is reused for a new transfer, the earlier transfer is
    treated as one without a batch.
    """

    def __init__(self) -> None:
        self._by_batch: weakref.WeakKeyDictionary[Leases, Set[int]] = weakref.WeakKeyDictionary()
        self._unbatched: Set[int] = frozenset()

    def batch_keys(self, but: Leases | None = None) -> set[int]:
        each = self._by_batch.items()
        return {
            key for batch, keys in each if batch is not but and not batch._released for key in keys
        }

    def any(self, live: Set[int], into: Leases | None) -> bool:
        earlier = frozenset() if into is None else self._by_batch.get(into, frozenset())
        return bool(self.batch_keys(but=into) or (self._unbatched | earlier) & live)

    def add(self, keys: Set[int], live: Set[int], into: Leases | None) -> None:
        if into is None:
            self._unbatched = self._unbatched & live | keys
        else:
            self._by_batch[into] = self._by_batch.get(into, frozenset()) & live | keys


class NixlPeer:
    """Keeps `agent` up to date with the keys of one owner, which is a `Nixl` in another agent.

    Make one NixlPeer for each remote agent, and use it from one thread at a time. From then on, the
    NixlPeer manages the agent's metadata for that owner.
    """

    def __init__(self, agent: Any) -> None:
        if not hasattr(agent, "add_remote_agent"):
            raise TypeError(f"agent must be a nixl_agent, not {type(agent).__name__}")
        self._agent, self._identity = agent, os.urandom(16)
        self._forget()

    def _forget(self) -> None:
        self._newest: News | None = None  # the newest update from the current owner
        self._former_owners: set[bytes] = set()
        self._keys: dict[int, bytes] = {}  # the live keys that are loaded, with their metadata
        self._dead = 0  # how many keys have been withdrawn since this peer last connected
        self._in_doubt = False  # whether a change to the agent's keys was interrupted
        self._transfers = _Transfers()

    @property
    def name(self) -> str | None:
        """The name of the owner's agent, for `initialize_xfer`. None before the first update."""
        return self._newest and self._newest.agent_name

    @property
    def heard(self) -> bytes:
        """A summary of the keys that this peer holds. Send it to the owner, for `Nixl.update`."""
        if not self._newest:
            return Heard(self._identity).encode()
        keys = self._keys.keys() | self._transfers.batch_keys()
        return Heard(self._identity, self._newest.owner, self._newest.version, keys).encode()

    def apply(self, update: bytes, *, into: Leases | None = None) -> Any:
        """Loads an update's keys. Returns the remote transfer list of its batch, without the empty
        rows, or None if there are no rows.

        `into` is the transfer's local batch. The transfer counts as under way until `into` is
        released. The rows are checked against `into`, and are returned in the same order as `into`.
        If the rows have names, `into` is required.
        """
        news, rows, table = decode_update(update)
        table = _paired(rows, table, into)
        old = self._newest
        same_owner = old is not None and news.owner == old.owner
        if old and news.owner in self._former_owners and news.answers != old.owner:
            raise RegistrationError(
                "This update is from before the owner's restart, or from another Nixl than the "
                f"last one. {ASK_AGAIN}"
            )
        newest = old if old and same_owner and news.version < old.version else news
        needed = news.needed & newest.live
        if table is not None and needed != news.needed:
            raise RegistrationError(f"This update's keys have been withdrawn since. {ASK_AGAIN}")
        kept = {key: data for key, data in self._keys.items() if same_owner and key in newest.live}
        new = {key: data for keys, data in news.new for key in keys if key in needed}
        if not all(key in kept or key in new for key in needed):
            raise RegistrationError(
                f"This update leaves out keys that this peer was never given. {ASK_AGAIN}"
            )
        keys, dead = new | kept, self._dead + len(self._keys) - len(kept)
        too_many = dead > news.dead_key_limit and len(keys) > len(kept)
        reconnect = self._must_reconnect(newest, too_many, into)

        self._transfers.add(needed, newest.live, into)
        if old and not same_owner:
            self._former_owners = self._former_owners - {news.owner} | {old.owner}
        self._load(newest, keys, keys.keys() - kept.keys(), reconnect)
        self._dead = 0 if reconnect else dead
        return None if table is None else rows.transfer_list(self._agent, table)

    def close(self) -> None:
        """Drops the owner's keys and connection. A later update starts afresh."""
        name = self.name
        self._forget()
        if name is not None:
            self._disconnect(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _must_reconnect(self, news: News, too_many: bool, into: Leases | None) -> bool:
        """Whether to reconnect. Raises if applying the update would break a transfer."""
        old = self._newest
        if _connected.get((id(self._agent), news.agent_name), self) is not self:
            raise RegistrationError(
                f"Another NixlPeer of this agent has the keys of {news.agent_name!r}. Use that "
                "one, or close it. An owner's registries can share one Nixl."
            )
        # NIXL disconnects from an owner by itself when a transfer finds that the owner is gone.
        if not old or self._in_doubt or not self._agent.check_remote_metadata(old.agent_name):
            return True
        required = news.connection != old.connection or (too_many and not news.dead_key_limit)
        if not (required or too_many):
            return False
        busy = self._transfers.any(news.live, into)
        if busy and required:
            raise RegistrationError(
                "NIXL must reconnect to load this update, and a transfer with the owner may be "
                "under way. Pass into= to every apply, release those batches, and apply this again."
            )
        return not busy

    def _load(self, news: News, keys: dict[int, bytes], new: Set[int], reconnect: bool) -> None:
        try:
            if reconnect:
                self._in_doubt = True
                for name in {self.name or news.agent_name, news.agent_name}:
                    self._disconnect(name)
                _connected[id(self._agent), news.agent_name] = self
                self._agent.add_remote_agent(news.connection)
            # Loading a key twice does no harm, so an interrupt leaves nothing to undo.
            for data in dict.fromkeys(keys[key] for key in sorted(keys if reconnect else new)):
                self._agent.add_remote_agent(data)
        except Exception as error:
            if not is_from_nixl(error):
                raise
            self.close()
            self._disconnect(news.agent_name)
            raise RegistrationError(
                f"NIXL refused the keys of agent {news.agent_name!r} ({error!r}), and this peer "
                "has dropped all of them. Check that the owner is running, has another name than "
                f"this agent and shares a back end with it. {ASK_AGAIN}"
            ) from error
        self._newest, self._keys, self._in_doubt = news, keys, False

    def _disconnect(self, name: str) -> None:
        if _connected.get((id(self._agent), name), self) is not self:
            return
        _connected.pop((id(self._agent), name), None)
        if name != self._agent.name and self._agent.check_remote_metadata(name):
            self._agent.remove_remote_agent(name)


def _paired(rows: Rows, table: Any, into: Leases | None) -> Any:
    """The table's rows in the order of `into`. Raises ValueError if the two do not match."""
    if into is None:
        if rows.manifest:
            raise ValueError(
                "This update's rows have names, so pass into= with the local batch, made from a "
                "mapping with the same names."
            )
        return table
    require_valid(into, "into")
    if table is None:
        raise ValueError("This update has no batch, so leave out into=.")
    local, names, buffers = into._snapshot()
    nbytes = column(local, 1)
    if rows.manifest:
        order, _ = _manifest.pair(names, buffers, nbytes, rows.manifest)
        if len(order) != len(table):
            raise UPDATE.damaged()
        table = table[order]
    elif names is not None:
        raise ValueError(
            "into has names, and this update's rows have none. Make both batches from mappings, or "
            "both from lists."
        )
    here, there = nbytes.tolist(), table[:, 1].tolist()
    if len(here) != len(there):
        raise ValueError(f"into has {len(here)} rows, and the update has {len(there)}.")
    if here != there:
        row = next(row for row, length in enumerate(here) if length != there[row])
        raise ValueError(
            f"Row {row} has {here[row]} bytes in into, and {there[row]} in the update."
        )
    return table
