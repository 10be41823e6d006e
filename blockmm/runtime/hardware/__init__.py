"""Find, test and time the devices and disks of this machine."""
