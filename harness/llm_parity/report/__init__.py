"""Terminal, HTML, Markdown, JUnit and history."""
