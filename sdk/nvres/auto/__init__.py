"""Turns nvres on in a script that does not mention it.

`nvres exec` puts `site/` on PYTHONPATH, so each Python of its command calls `startup.attach` when
it looks for torch. That sends torchelastic to `nvres-run` (`torchrun.py`), and makes a rank of any
process that creates its default process group (`ranks.py`), in which trainers are then recognised
(`trainers/`). `nvres-run` and Ray's workers (`ray.py`) come in further down that chain.
"""
