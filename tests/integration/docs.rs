//! The examples in the manual and in `--help` are run, so that they stay true.

use std::path::PathBuf;

use regex::Regex;

use crate::support::{Run, Sandbox, repository};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = repository().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = docs
        .chain(repository().read_dir().unwrap().map(|entry| entry.unwrap().path()))
        .filter(|path| path.extension().is_some_and(|e| e == "md"));
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = Regex::new(&format!(r"(?ms)^```{language}\n(.*?)^```")).unwrap();
    fenced.captures_iter(page).map(|block| block.get(1).unwrap().as_str()).collect()
}

/// The arguments in a line that runs lakesnap, without a comment or what the shell would do with its output.
fn arguments(line: &str) -> Option<String> {
    let line = line.trim();
    let words = shlex::split(line.strip_prefix("lakesnap ").or(line.strip_prefix("cargo run -- "))?)?;
    let words = words.iter().map(String::as_str).take_while(|word| !matches!(*word, ">" | "|" | "&" | "&&" | "||"));
    shlex::try_join(words).ok()
}

/// Whether `output` is `shown`, in which `...` stands for anything, and a duration for any other.
fn reads_as(shown: &str, output: &str) -> bool {
    let durations = Regex::new(r"\d+\.\d+s\b").unwrap();
    let pattern = regex::escape(&durations.replace_all(shown.trim_end(), "0s")).replace(r"\.\.\.", ".*");
    Regex::new(&format!("(?s)^{pattern}$")).unwrap().is_match(&durations.replace_all(output.trim_end(), "0s"))
}

/// A page's `console` blocks run in order in a copy of the sample project, and must print what they show.
#[test]
fn transcripts_are_what_the_sample_project_prints() {
    let mut commands = 0;
    for (path, page) in pages() {
        let sandbox = Sandbox::sample();
        let transcript = format!("\n{}", blocks(&page, "console").concat());
        for step in transcript.split("\n$ ").skip(1) {
            let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
            let arguments = arguments(line).unwrap_or_else(|| panic!("{}: `{line}` is not lakesnap", path.display()));
            let run = Run::of(sandbox.command(&arguments).env("LAKESNAP_THREADS", "1"));
            let output = format!("{}{}", run.stdout, run.stderr).replace(&format!("{}/", sandbox.lake()), "");
            assert!(reads_as(shown, &output), "{} shows\n{shown}\nfor {run}", path.display());
            commands += 1;
        }
    }
    assert!(commands >= 10);
}

/// Commands in `sh` blocks name the reader's own files and buckets, so they are parsed and not run.
#[test]
fn other_commands_in_the_manual_have_only_real_flags() {
    let sandbox = Sandbox::new();
    for (_, page) in pages() {
        for arguments in blocks(&page, "sh").concat().replace("\\\n", " ").lines().filter_map(arguments) {
            sandbox.ok(&format!("{arguments} --help"));
        }
    }
}

#[test]
fn every_command_has_a_page_entry_and_an_example_that_works() {
    let manual = std::fs::read_to_string(repository().join("docs/commands.md")).unwrap();
    let subcommands = Regex::new(r"(?s)Commands:\n(.*?)\n\n").unwrap();
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let sandbox = Sandbox::sample();
        let help = sandbox.ok(&format!("{command} --help")).stdout;
        if let Some(list) = subcommands.captures(&help) {
            let names = list[1].lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
            commands.extend(names.filter(|name| !["", "help"].contains(name)).map(|name| format!("{command} {name}")));
            continue;
        }
        assert!(manual.contains(&format!("`{}", command.trim())), "docs/commands.md lacks{command}");
        let (_, examples) = help.split_once("Example:\n").unwrap_or_else(|| panic!("{command} has no example"));
        let examples: Vec<_> = examples.lines().filter_map(arguments).collect();
        assert!(!examples.is_empty(), "{help}");
        if !command.contains("snapshot") && !command.contains("backfill") {
            sandbox.ok("snapshot");
        }
        for example in examples {
            // An import needs a history that dbt made, and a server never ends.
            let needs_more = example.starts_with("import") || example.starts_with("cluster");
            sandbox.ok(&format!("{example} {}", if needs_more { "--help" } else { "" }));
        }
    }
}
