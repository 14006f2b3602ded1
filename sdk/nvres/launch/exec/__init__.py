"""`nvres exec`: runs any launcher's command with nvres on, and again when the job restarts.

It loads no torch. What happens inside the command's processes is in `nvres.auto`.
"""
