"""A strict stand-in for IBM Spectrum LSF that really runs jobs, on several named hosts of one machine.

It takes only what LSF 10.1 documents. Where the documentation leaves a choice, it does what is hardest on a client.
"""
