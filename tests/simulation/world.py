"""A simulated clock and network round the real collector core."""

import functools
import heapq
import itertools
import random
from collections import defaultdict

import msgspec

from nvres.link.outbox import Outbox
from nvres.wire.nodes import NodeOrder
from nvres.wire.restarts import Order
from nvres.wire.session import Ack, HelloWanted, Notice, NoticeSeen, Refused, Welcome
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import JobState, SaveEvent, SaveState, Send, StateEncoder
from nvres_collector.control.status import Conclusions
from nvres_collector.monitor import Monitor

TICK_SECONDS = 1.0
_decode_state = functools.lru_cache(4)(msgspec.msgpack.Decoder(JobState).decode)
"""For states that are only looked at."""


class PlantedError(Exception):
    """The one error that the simulated collector carries on from, as the real one does from all."""


class World:
    node_type = None
    """That of nodes with a launcher, if it is not the usual one."""
    may_have_gap = False
    """A successor may lack some of what was decided."""

    def __init__(self, seed, monitored=False):
        """`monitored` runs analysis and views too, in step with the core."""
        self.monitored = monitored
        self.random = random.Random(seed)
        self.now = 1000.0
        self.loss = self.repeats = self.delay = 0.0
        self.states, self.events = {}, []
        """The journal. For each run: its entries, and the live state that they should give."""
        self.collector = None
        self.errors, self.is_guarded = 0, False
        self.crash_at_next_decision = self.measures_silences = False
        self.on_save = lambda state: None
        self.clients, self.peers = [], {}
        self._heard, self._longest_silences, self._listens_since = {}, {}, self.now
        self._queue, self._numbers = [], itertools.count()
        self.start_collector()
        self.every(TICK_SECONDS, self._tick)

    def __enter__(self):
        """Guards the collector."""
        self.is_guarded = True

    def __exit__(self, error, *_):
        self.is_guarded = False
        self.errors += error is PlantedError
        return error is PlantedError

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._queue, (self.now + seconds, next(self._numbers), action, arguments))

    def every(self, seconds, action):
        """Until the action returns False."""

        def repeat():
            if action() is not False:
                self.after(seconds, repeat)

        self.after(self.random.random() * seconds, repeat)

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
            if until():
                return True
        self.now = max(self.now, end)
        return False

    @property
    def state(self):
        """The first run's, as journalled."""
        saved = next(iter(self.states.values()), None)
        return saved and _decode_state(saved[1])

    @property
    def latest_state(self):
        return _decode_state(list(self.states.values())[-1][1])

    def replay(self):
        """Each run's state, from the changes in its journal."""
        states = [JobState.restore(entries) for entries, _ in self.states.values()]
        live = [_decode_state(state) for _, state in self.states.values()]
        assert states == live, "the journal's changes do not give the live state"
        return states

    def longest_silence(self, client):
        """The longest that one collector has gone without a word from it."""
        last = max(self._heard.get(client, client.born), self._listens_since)
        return max(
            self._longest_silences.get(client, 0), self.now - last if self.is_listening() else 0
        )

    def is_listening(self):
        return self.collector is not None

    def note_heard(self, client):
        if self.measures_silences and isinstance(client, Client):
            self._longest_silences[client] = self.longest_silence(client)
            self._heard[client] = self.now

    def note_new_collector(self):
        self._longest_silences = {client: self.longest_silence(client) for client in self.clients}
        self._listens_since = self.now

    def start_collector(self):
        if self.collector is None:
            self.note_new_collector()
            self.collector = Collector(f"c{next(self._numbers)}", self.now, standalone=True)
            self.collector.guard, self.monitor = lambda: self, Monitor()
            self._encoders = defaultdict(StateEncoder)
            for state in self.replay():
                self.collector.recover(state, [e for run, e in self.events if run == state.run])

    def crash_collector(self, seconds):
        self._stop_collector()
        peers, self.peers = self.peers, {}
        for client in peers.values():
            client.disconnect()
        self.after(seconds, self.start_collector)

    def _stop_collector(self):
        self._longest_silences = {client: self.longest_silence(client) for client in self.clients}
        self.collector = None

    def connect(self, client):
        peer = b"%d" % next(self._numbers)
        self.peers[peer] = client
        return peer

    def to_collector(self, peer, packet):
        self._carry(self._arrive, peer, packet)

    def _carry(self, deliver, *arguments):
        chance = self.random.random
        if chance() >= self.loss:
            self.after(0.001 + self.delay * chance() ** 3, deliver, *arguments)
            if chance() < self.repeats:
                self.after(4 * self.delay * chance(), deliver, *arguments)

    def _arrive(self, peer, packet):
        if self.collector and peer in self.peers:
            self.note_heard(self.peers[peer])
            with self:
                self.collector.receive(peer, packet, self.now, may_control=True)
            self._act()

    def _tick(self):
        if self.collector:
            self.collector.tick(self.now)
            self._act()

    def _act(self):
        actions = self.collector.flush()
        if self.monitored:
            results = self.monitor.apply(actions, self.now)
            for result in results:
                if type(result) is Conclusions:
                    self.collector.conclude(result, self.now)
            actions += self.collector.flush() + results
        # A crash may come before the journal, after it, or half way through the sending.
        crashing = self.crash_at_next_decision and any(type(a) is SaveState for a in actions)
        if not crashing or self.random.random() < 0.7:
            self._journal(actions)
            for action in actions:
                for peer in action.peers if type(action) is Send else ():
                    if (client := self.peers.get(peer)) and not (crashing and self.flip()):
                        self._carry(client.arrive, peer, action.message)
        if crashing:
            self.crash_at_next_decision = False
            self._stop_collector()
            self.after(0.01, self.crash_collector, self.random.uniform(0.1, 3))

    def flip(self):
        return self.random.random() < 0.5

    def _journal(self, actions):
        for action in actions:
            if type(action) is SaveState:
                run = action.state.run
                entry, is_whole = self._encoders[run].encode(action)
                entries = (entry,) if is_whole else (*self.states[run][0], entry)
                self.states[run] = entries, msgspec.msgpack.encode(action.state)
                self.on_save(action.state)
            elif type(action) is SaveEvent:
                self.events.append((action.run, action.event))


class Client:
    """A process with a link: the real outbox, without the socket and the thread."""

    def __init__(self, world, hello):
        self.world, self.hello, self.outbox = world, hello, Outbox()
        self.alive, self.frozen, self.cut = True, False, False
        self.peer, self.connected, self.alone_since = None, False, world.now
        self.born, self.printed = world.now, []
        world.clients.append(self)
        world.after(0, self.beat)
        world.every(1.0, self.beat)

    @property
    def acts(self):
        return self.alive and not self.frozen

    def beat(self):
        if self.acts and not self.cut:
            if self.peer is None and self.world.is_listening():
                self.peer = self.world.connect(self)
            self.flush()
            self.send(self.wrap_pulse() if self.connected else self.outbox.wrap(self.hello))
        if self.acts:
            self.think()
        return self.alive

    def wrap_pulse(self):
        return self.outbox.wrap(self.pulse())

    def post(self, event):
        self.outbox.add(event)
        self.flush()

    def flush(self):
        if self.connected:
            for packet in self.outbox.due():
                self.send(packet)

    def send(self, packet):
        if self.peer and not self.cut:
            self.world.to_collector(self.peer, packet)

    def disconnect(self):
        if self.connected:
            self.alone_since = self.world.now
        self.world.peers.pop(self.peer, None)
        self.peer, self.connected = None, False

    def arrive(self, peer, message):
        if peer != self.peer or not self.acts or self.cut:
            return
        match message:
            case Ack():
                self.outbox.acknowledge(message.seen)
            case HelloWanted() if self.connected:
                self.connected, self.alone_since = False, self.world.now
            case Welcome():
                self.hello = msgspec.structs.replace(self.hello, run=message.run)
                self.connected = True
                self.outbox.rewind()
                self.welcomed()
                self.flush()
            case Order() | NodeOrder():
                if self.outbox.is_news(message):
                    self.order = message
                    self.think()
            case Notice():
                if not self.outbox.is_repeat(message):
                    self.printed.append(message.text)
                self.send(self.outbox.wrap(NoticeSeen(message)))
            case Refused() | HelloWanted():
                pass
            case _:
                self.answered(message)

    def welcomed(self):
        pass

    def answered(self, message):
        pass
