from .comparer import differs as differs
