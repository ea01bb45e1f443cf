"""How far a right result may differ from eager's: noise, comparison, and the inputs to try."""
