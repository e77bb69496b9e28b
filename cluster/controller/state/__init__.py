"""What the controller wants and observes, and how it saves what it wants for a successor."""
