import os
import sys

import msgspec

from nvres.agent.loop import Agent
from nvres.link.relay import AgentSettings

Agent(msgspec.json.decode(sys.argv[1], type=AgentSettings)).run()
os._exit(0)  # The launcher waits for this exit, and nothing is left to finalise.
