"""A world whose collector runs on a node and can move, with the real fence, log and succession."""

import math
from collections import defaultdict

import msgspec

from nvres.agent.succession import Following, Succession
from nvres.agent.supervisor import Outage, StoreNews
from nvres.wire.failover import Claim, Pin, PinSeen, StoreError, StoreSpec
from nvres.wire.nodes import NodeOrder
from nvres.wire.restarts import Order
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import JobState, SaveEvent, SaveState, Send, StateEncoder
from nvres_collector.failover.leadership import Leadership
from nvres_collector.failover.log import DecisionLog
from tests.simulation.nodes import Node
from tests.simulation.world import Client, World

_ANSWER_SECONDS = 20


class StoreAccess:
    """One node's way to the store. A request that fails may have been carried out."""

    def __init__(self, node):
        self._node, self._world, self._values = node, node.world, node.world.store
        self.before_request = None

    def create(self, name, value):
        self._request(writes=True)
        has_won = self._values.setdefault(name, value) is value
        if self._world.random.random() < self._world.lost_answers:
            raise StoreError("the answer was lost")
        return has_won

    def put(self, name, value):
        self._request(writes=True)
        self._values[name] = value

    def get(self, name):
        self._request()
        return self._values.get(name)

    def names(self, folder=""):
        self._request()
        if folder:
            return [name[4:] for name in self._values if name.startswith("log/")]
        return [name for name in self._values if name[0] != "l"]

    def delete(self, name):
        self._request()
        self._values.pop(name, None)

    def _request(self, *, writes=False):
        if self.before_request:
            self.before_request()
        if self._node.lacks_store:
            raise StoreError("it is out of reach")
        if writes and self._world.store_is_full:
            raise StoreError("it is full")


class Call:
    """Runs a moment later, or at once for one who waits. It hangs while the store does."""

    def __init__(self, node, function):
        self.is_done, self._node, self._function = False, node, function
        node.world.after(node.world.random.random() / 20, self._run_in_background)

    def result(self, seconds=None):
        if self._function and not self._hangs:
            self._run()
        if not self.is_done:
            raise TimeoutError
        if isinstance(self._value, StoreError):
            raise self._value
        return self._value

    @property
    def _hangs(self):
        return self._node.lacks_store and self._node.world.store_hangs

    def _run_in_background(self):
        if self._function and self._node.alive:
            if self._hangs or self._node.frozen:
                self._node.world.after(0.5, self._run_in_background)
            else:
                self._run()

    def _run(self):
        function, self._function = self._function, None
        try:
            self._value = function()
        except StoreError as error:
            self._value = error
        self.is_done = True


class Server:
    """A collector's process."""

    def __init__(self, node, claim, backup=None):
        self.node, self.world, self.claim, self.backup = node, node.world, claim, backup
        self.alive, self.is_paused, self.core, self._waiting = True, False, None, []
        self.pauses_in = None
        """After how many requests to the store, and for how long."""
        self._store, self._encoders = StoreAccess(node), defaultdict(StateEncoder)
        self._store.before_request = self._pause_if_due
        self._is_deciding = False
        self.world.servers[claim] = self
        self.world.after(self.world.random.uniform(0.1, 1), self.world.every, 0.5, self._tick)

    @property
    def acts(self):
        return self.alive and self.node.alive and not self.is_paused

    def pause(self, seconds):
        if not self.is_paused:
            self.is_paused = True
            self.world.after(seconds, self._wake)

    def crash(self):
        """Its agent starts another, with the same claim."""
        if self.acts:
            self._exit()
            self.world.after(1, self._revive)

    def arrive(self, peer, packet):
        if not (self.acts and self.core):
            self._waiting.append((peer, packet))
            return
        if self is self.world.leader:
            self.world.note_heard(self.world.peers.get(peer))
        if type(packet.body) is PinSeen:
            self.leadership.on_pin_seen(packet.body)
        self.core.receive(peer, packet, self.world.now, may_control=True)
        self._act(self.core.flush())

    def _start(self):
        world, handover, state = self.world, None, self.backup
        try:
            if Claim.newest_number(self._store) != self.claim:
                return self._exit()
            handover = DecisionLog(self._store, self.claim).read()
        except StoreError:
            if state is None and self.claim > 1:
                return self.crash()
        events = [event for _, event in world.events]
        state = state and msgspec.msgpack.decode(state, type=JobState)
        if handover and not (state and state.serials.newest >= handover.state.serials.newest):
            state, events = handover.state, handover.events
            world.note_takeover(self.claim, state, events)
        self.core = Collector(f"c{self.claim}", world.now, standalone=False)
        self.core.store = StoreSpec("home", "key")
        if self is world.leader:
            world.note_new_collector()
        if state:
            self.core.recover(state, events)
        self.leadership = Leadership(self.core, "key", self.claim, self._store, self.node.call)
        return self._act(self.core.flush())

    def _tick(self):
        if self.acts and not self.core:
            self._start()
        if self.acts and self.core:
            pins = self.leadership.tick(self.world.now)
            if not self.leadership.is_holding:
                self.core.tick(self.world.now)
            self._act(self.core.flush() + pins)
            waiting, self._waiting = self._waiting[:100], []
            for peer, packet in waiting:
                self.arrive(peer, packet)
        return self.alive and self.node.alive

    def _act(self, actions):
        if actions or self.leadership.is_superseded:
            self._is_deciding = True
            actions = self.leadership.release(actions)
            if actions:
                self._pause_if_due()
            self._is_deciding = False
            if self.acts:
                self._carry_out(actions)
            if self.leadership.is_superseded:
                self._exit()

    def _carry_out(self, actions):
        world, leadership = self.world, self.leadership
        if world.store_is_full and leadership._problem and not leadership.is_holding:
            world.may_have_gap |= any(leadership._unpinned())
        for action in actions:
            if type(action) is SaveState:
                self.backup = msgspec.msgpack.encode(action.state)
            elif type(action) is Send:
                world.note_sent(self.claim, action.message)
                for peer in action.peers:
                    world.to_client(self, peer, action.message)
        world.journal(self, actions, self._encoders)

    def _pause_if_due(self):
        """In the middle of a decision. The rest of the world goes on meanwhile."""
        if self.pauses_in and self._is_deciding:
            requests, seconds = self.pauses_in
            self.pauses_in = (requests - 1, seconds) if requests else None
            if not requests:
                self.is_paused = True
                self.world.run(seconds)
                self.is_paused = False

    def _wake(self):
        self.is_paused = False

    def _exit(self):
        self.alive = False
        for peer, client in list(self.world.peers.items()):
            if self.world.routes[peer] is self and self.world.reaches(client, self):
                client.disconnect()

    def _revive(self):
        if self.node.alive and self.node.frozen:
            self.world.after(1, self._revive)
        elif self.node.alive and self.node.claim == self.claim:
            Server(self.node, self.claim, self.backup)


class StandbyNode(Node):
    """Its agent has a `Succession`, and is that one's `Host`."""

    def __init__(self, job, name, launcher):
        self.side, self.store_is_cut, self._asked_at = 0, False, None
        self.succession, self._is_seeking = None, False
        super().__init__(job, name, launcher)
        self._new_succession(Following())
        if not self.world.servers:
            Server(self, 1)

    @property
    def claim(self):
        return self.succession.following.claim.number

    @property
    def lacks_store(self):
        return self.store_is_cut or (self.side != 0 and self.world.store_is_on_network)

    @property
    def is_pinned(self):
        return bool((pin := self.succession.following.pin) and pin.is_on)

    def call(self, function, name):
        return Call(self, function)

    def reserve_address(self):
        return self.hello.host

    def settle(self, claim, *, has_won):
        if has_won:
            assert claim.number not in self.world.servers, "two collectors have one claim"
            Server(self, claim.number)

    def follow(self, claim):
        self.disconnect()
        self.alone_since = self.world.now

    def wrap_pulse(self):
        self._asked_at = self._asked_at or self.world.now
        return self.outbox.wrap_as_question(self.pulse())

    def arrive(self, peer, message):
        if peer == self.peer and self.acts and not self.cut:
            self._asked_at = None
        super().arrive(peer, message)

    def answered(self, message):
        if type(message) is Pin and self.succession.accept(message):
            self.send(self.outbox.wrap(PinSeen(self.hello.node, message)))

    def disconnect(self):
        self._asked_at = None
        super().disconnect()

    def think(self):
        if self.acts and not self._is_seeking and self._seconds_unanswered >= 0.5:
            self._is_seeking = True
            self.world.every(0.25, self._seek)
        super().think()

    def outage(self):
        if self.connected or (self.succession.job_goes_on and self.hello.run):
            return None
        seconds, lacks_store = self.world.now - self.alone_since, not self.succession.heartbeat
        return Outage(seconds, "it is away", may_move=True, may_be_replaced=lacks_store)

    def replace_agent(self):
        self.world.may_have_gap |= self.succession.is_claiming
        super().replace_agent()
        self._new_succession(self.succession.following)

    @property
    def _seconds_unanswered(self):
        return self.world.now - (self._asked_at or self.world.now) if self.connected else math.inf

    def _new_succession(self, following):
        self.succession = Succession(self.hello, following, StoreAccess(self), self.call, self)

    def _seek(self):
        succession, seconds = self.succession, self._seconds_unanswered
        if self.acts:
            may_claim = bool(self.hello.run) and not self.supervisor.outcome
            succession.advance(self.world.now, seconds, may_claim=may_claim)
            if self.hello.run and (heartbeat := succession.heartbeat):
                self._tell(StoreNews(heartbeat, succession.is_given_up))
            if self.connected and seconds >= _ANSWER_SECONDS:
                self.disconnect()
        self._is_seeking = self.alive and (seconds >= 0.5 or succession.is_claiming)
        return self._is_seeking


class MovingWorld(World):
    node_type = StandbyNode

    def __init__(self, seed):
        self.store, self.servers, self.routes = {"claim-1": msgspec.json.encode(Claim(1))}, {}, {}
        self.store_is_full = self.store_is_on_network = self.store_hangs = False
        self.lost_answers = 0
        self._taken_over, self._sent, self._claims = {}, {}, {}
        """By claim: the newest order that its collector began with, and the newest that it sent."""
        self._journalled_by, self._unreached_since = 0, {}
        super().__init__(seed)

    @property
    def leader(self):
        return self.servers[max(self.servers)]

    def start_collector(self):
        """The first node does."""

    def connect(self, client):
        if isinstance(client, Client):
            node = getattr(client, "node", client)
            if node is client or node.connected or client not in self._claims:
                self._claims[client] = node.claim
            server = self.servers.get(self._claims[client])
        else:
            server = self.leader
        if not (server and server.alive and self.reaches(client, server)):
            return None
        self.routes[peer := super().connect(client)] = server
        return peer

    def is_listening(self):
        return True

    def reaches(self, client, server):
        node = getattr(client, "node", client)
        return server.node.alive and getattr(node, "side", 0) == server.node.side

    def to_collector(self, peer, packet):
        if not (client := self.peers.get(peer)):
            return
        server, node = self.routes[peer], getattr(client, "node", None)
        if node and node.connected and node.claim > server.claim:
            client.disconnect()  # A rank goes where its agent does.
        elif not self.reaches(client, server):
            if self.now - self._unreached_since.setdefault(peer, self.now) > _ANSWER_SECONDS:
                client.disconnect()
        elif server.alive:
            self._unreached_since.pop(peer, None)
            self._carry(server.arrive, peer, packet)
        else:
            client.disconnect()

    def to_client(self, server, peer, message):
        if (client := self.peers.get(peer)) and self.reaches(client, server):
            self._carry(client.arrive, peer, message)

    def crash_collector(self, seconds):
        self.leader.crash()

    def journal(self, server, actions, encoders):
        """All hosts' journals as one, in which a later collector has the last word."""
        if server.claim >= self._journalled_by:
            self._journalled_by, self._encoders = server.claim, encoders
            self._journal(actions)

    # The rules

    def note_sent(self, claim, message):
        if type(message) in (Order, NodeOrder):
            self._sent[claim] = max(self._sent.get(claim, (0, 0)), (message.term, message.serial))
            self._check_orders()

    def note_takeover(self, claim, state, events):
        numbers = [event.number for event in events]
        assert numbers == list(range(1, state.timeline.events + 1)), "the timeline has a hole"
        self._taken_over.setdefault(claim, state.serials.newest)
        self._check_orders()
        if claim >= self._journalled_by:
            self._journalled_by = claim
            self._journal([SaveEvent(state.run, event) for event in events])

    def _check_orders(self):
        """Two things may leave a gap in the log, and so end a job, which then says so: an agent
        that dies as it claims, and a full store while some node has given no pin.
        """
        for claim, known in () if self.may_have_gap else self._taken_over.items():
            earlier = (sent for other, sent in self._sent.items() if other < claim)
            assert max(earlier, default=known) <= known, "an order that the successor does not know"
