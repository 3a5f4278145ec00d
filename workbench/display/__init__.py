"""Text, Markdown, HTML, plots and widgets. It draws what it is given, and imports no other layer."""
