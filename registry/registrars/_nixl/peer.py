"""The peer's end of the updates: one owner's keys, loaded into a NIXL agent."""

from typing import Any, Self

from registry import RegistrationError
from registry.registrars._nixl.messages import Update, encode_heard

ASK_AGAIN = "Ask the owner for a new update, and give it this peer's `heard`."


class NixlPeer:
    """Keeps `agent` up to date with the keys of one owner, which is a `Nixl` in another agent.

    Make one for each owner, and use it from one thread at a time. It takes over the agent's
    metadata for that owner.
    """

    _name: str | None
    _owner: bytes
    _version: int  # of the newest update, and `_live` is from that one
    _live: set[int]
    _keys: dict[int, bytes]  # the metadata that the agent has loaded

    def __init__(self, agent: Any) -> None:
        if not hasattr(agent, "add_remote_agent"):
            raise TypeError(f"agent must be a nixl_agent, not {type(agent).__name__}")
        self._agent = agent
        self._forget()

    @property
    def name(self) -> str | None:
        """The name of the owner's agent, for `initialize_xfer`. None before the first update."""
        return self._name

    @property
    def heard(self) -> bytes:
        """What this peer holds, to be sent to the owner for its `Nixl.update`."""
        return encode_heard(self._owner, self._keys)

    def apply(self, update: bytes) -> Any:
        """Loads an update's new keys and drops the withdrawn ones.

        Returns the remote transfer list of the update's batch, without its empty rows, or None if
        there are no rows. NIXL can drop keys only by reconnecting, so no transfer with this owner
        may be under way if a key that this peer holds has been withdrawn.
        """
        news = Update.decode(update)
        same_owner = news.owner == self._owner
        if not same_owner and news.answers != self._owner:
            raise RegistrationError(
                "This update comes from another owner than the last one, or from before a "
                f"restart, and was not made for this peer. {ASK_AGAIN}"
            )
        held, version, live = {}, news.version, set(news.live)
        if same_owner:
            held = self._keys
            if version < self._version:  # repeated or overtaken: our list of live keys is newer
                version, live = self._version, self._live
        if not live.issuperset(news.needed):
            raise RegistrationError(f"This update's keys have been withdrawn since. {ASK_AGAIN}")
        if not held.keys().isdisjoint(news.split):
            raise RegistrationError(
                f"This update withdraws a key, and lacks those that replace it. {ASK_AGAIN}"
            )
        keys = {key: metadata for key, metadata in (held | news.new).items() if key in live}
        if not keys.keys() >= set(news.needed):
            raise RegistrationError(
                f"This update leaves out keys that this peer was never given. {ASK_AGAIN}"
            )
        self._load(news, keys, reconnect=not same_owner or not live.issuperset(held))
        self._owner, self._version, self._live, self._keys = news.owner, version, live, keys
        return news.rows.transfer_list(self._agent)

    def close(self) -> None:
        """Drops the owner's keys and connection. A later update starts afresh."""
        name = self._name
        self._forget()
        if name is not None:
            self._disconnect(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _forget(self) -> None:
        self._name, self._owner, self._version, self._live, self._keys = None, b"", 0, set(), {}

    def _disconnect(self, name: str) -> None:
        # NIXL may have dropped the owner already, as it does when a transfer finds it gone.
        if name != self._agent.name and self._agent.check_remote_metadata(name):
            self._agent.remove_remote_agent(name)

    def _load(self, news: Update, keys: dict[int, bytes], reconnect: bool) -> None:
        """Makes the agent hold exactly `keys`, or else nothing of this owner."""
        try:
            if reconnect or not self._agent.check_remote_metadata(news.agent_name):
                self.close()
                self._disconnect(news.agent_name)  # what the agent holds under that name is older
                self._name = news.agent_name
                self._agent.add_remote_agent(news.connection)
            for key in keys.keys() - self._keys.keys():
                self._agent.add_remote_agent(keys[key])
        except BaseException as error:
            self.close()
            if not isinstance(error, Exception):
                raise
            raise RegistrationError(
                f"NIXL refused the keys of agent {news.agent_name!r} ({error!r}), and this peer "
                "has dropped all of them. Check that the owner is running, has another name than "
                f"this agent and shares a backend with it. {ASK_AGAIN}"
            ) from error
