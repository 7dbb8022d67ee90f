"""The topic study: is a concept or a narrative frame still read from plain text?"""
