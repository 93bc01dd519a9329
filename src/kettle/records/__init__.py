"""Typed, versioned records. Commands, tools and pages are views of these.

A job.py goes to a judge. It answers with a result.py, an analysis.py or a roofline.py, each built
on job_record.py. events.py is an episode's log. reasons.py, flags.py and baselines.py are tables.
"""
