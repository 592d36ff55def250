"""The words that the knowledge metrics ignore: function words, and words that every persona has."""

_ENGLISH = """
a about above after again against all also am an and any are as at be because been before being below between both but
by can could did do does doing down during each few for from further get go got had has have having he her here hers
herself him himself his how i if in into is it its itself just keep me more most much my myself no nor not now of off
on once only or other our ours ourselves out over own really s same she should so some such t take than that the their
theirs them themselves then there these they think this those through to too under until up very want was we were what
when where which while who whom why will with would you your yours yourself yourselves
aren't can't couldn't didn't doesn't don't hadn't hasn't haven't he's i'd i'll i'm i've isn't it's let's she's shouldn't
that's there's they're they've wasn't we're we've weren't what's won't wouldn't you'd you'll you're you've
enjoy enjoys favorite like likes love loves need needs work works
"""
_CHINESE = "的了是在我你他她它们这那有和也都就还很吗呢吧啊呀哦嗯不个么"

STOP_WORDS = frozenset([*_ENGLISH.split(), *_CHINESE, *".,，。"])
