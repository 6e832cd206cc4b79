# Compiled so that Ctrl-C cannot come between entering and the note of it.
