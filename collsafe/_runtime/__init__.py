"""What every back end shares: the job, its teams and threads, the monitor, interrupts, patches and the end."""
