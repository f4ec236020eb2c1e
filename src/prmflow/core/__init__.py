"""Problems, trees and steps, and the plumbing that every other package uses."""
