"""The devices that a program is compiled for, and the settings that it is compiled under."""
