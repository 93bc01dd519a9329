"""`kettle serve`. `api` describes the requests, `routes` answers them, `guard` says who may
call, and `server` listens and stops.
"""
