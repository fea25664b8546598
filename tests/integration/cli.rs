//! What all commands share: help, global flags, streams and exit codes.

use crate::support::Sandbox;

#[test]
fn completions_name_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        Sandbox::new().ok(&format!("completions {shell}")).prints("memory-limit");
    }
}

#[test]
fn a_memory_limit_must_be_workable() {
    let sandbox = Sandbox::new();
    sandbox.run("completions bash --memory-limit 64MB").exits(2).reports("at least `128MB`");
    sandbox.run("completions bash --memory-limit lots").exits(2).reports("such as `512MB`");
}
