"""One job definition per feature. Every interface builds these and presents their results."""
