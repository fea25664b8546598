//! The two output streams: results go to stdout; progress, warnings and errors go to stderr.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use console::{Style, style};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::args::{Global, LogFormat};
use super::text::{harmless, harmless_lines, seconds};
use crate::model::{Error, Event, Result, secrets, time};

/// Prints from any thread. Whatever it is given as text is made harmless first, and has its secrets taken out.
#[derive(Clone)]
pub struct Console(Arc<State>);

struct State {
    json: bool,
    quiet: bool,
    verbose: bool,
    log_format: LogFormat,
    started: Instant,
    bar: Mutex<Option<ProgressBar>>,
    has_printed: AtomicBool,
    stdout_failure: OnceLock<Error>,
}

impl Console {
    pub fn new(global: &Global) -> Self {
        // Left alone, the `console` crate lets `CLICOLOR_FORCE` win over this.
        if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
            console::set_colors_enabled(false);
            console::set_colors_enabled_stderr(false);
        }
        Self(Arc::new(State {
            json: global.json,
            quiet: global.quiet,
            verbose: global.verbose,
            log_format: global.log_format,
            started: Instant::now(),
            bar: Mutex::default(),
            has_printed: AtomicBool::default(),
            stdout_failure: OnceLock::new(),
        }))
    }

    /// A line that tells a person what was done. `--json` and `--quiet` leave it out.
    pub fn say(&self, line: impl AsRef<str>) {
        if !self.0.json && !self.0.quiet {
            self.line(line);
        }
    }

    /// A line of the result that was asked for, which `--quiet` keeps.
    pub fn line(&self, line: impl AsRef<str>) {
        self.print_line(&secrets::scrub(line.as_ref()));
    }

    fn print_line(&self, line: &str) {
        self.print(format!("{}\n", harmless_lines(line, "")).as_bytes());
    }

    /// The command's one JSON document, printed only under `--json`.
    pub fn document(&self, document: &impl Serialize) {
        if self.0.json {
            self.print_line(&format!("{:#}", secrets::scrub_json(json!(document))));
        }
    }

    /// Writes to stdout as it is, and says whether anyone still reads. A closed pipe does not stop a job midway.
    pub fn print(&self, bytes: &[u8]) -> bool {
        self.0.has_printed.store(true, Ordering::Relaxed);
        self.clear_progress();
        let mut stdout = io::stdout().lock();
        let Err(error) = stdout.write_all(bytes).and_then(|()| stdout.flush()) else { return true };
        if error.kind() != io::ErrorKind::BrokenPipe {
            _ = self.0.stdout_failure.set(Error::storage(format!("cannot write to stdout: {error}")));
        }
        false
    }

    pub fn observe(&self, event: Event) {
        match event {
            Event::Warning(message) => self.warn(&message),
            Event::Note(message) => self.note(&message),
            Event::Started { task, total } => {
                self.note(&task);
                self.start_progress(&task, total);
            }
            Event::Advanced(amount) => self.0.bar.lock().iter().for_each(|bar| bar.inc(amount)),
        }
    }

    pub fn warn(&self, message: &str) {
        if !self.0.quiet {
            self.log("warning", Style::new().yellow(), message, None);
        }
    }

    /// Advice on what to do next.
    pub fn hint(&self, message: &str) {
        if !self.0.quiet {
            self.log("hint", Style::new().cyan(), message, None);
        }
    }

    /// Where `changes` goes on from. A consumer cannot do without it, so `--quiet` does not hide it.
    pub fn next_commit(&self, version: u64) {
        self.log("next", Style::new().cyan(), &format!("--since {version}"), None);
    }

    /// A step, for `--verbose`.
    pub fn note(&self, message: &str) {
        if self.0.verbose {
            self.log("info", Style::new().dim(), &format!("[{}] {message}", seconds(self.0.started.elapsed())), None);
        }
    }

    /// Reports a failure that the command carries on from.
    pub fn error(&self, error: &Error) {
        self.log("error", Style::new().red(), &error.message, Some(error));
    }

    /// Reports the failure that ended the command. Under `--json` it is the document, unless one has begun.
    pub fn fatal(&self, error: &Error) {
        self.clear_progress();
        self.error(error);
        if !self.0.has_printed.load(Ordering::Relaxed) {
            self.document(&json!({ "error": error }));
        }
    }

    /// Fails if some of the result could not be written.
    pub fn finish(&self) -> Result<()> {
        self.clear_progress();
        self.0.stdout_failure.get().cloned().map_or(Ok(()), Err)
    }

    fn log(&self, level: &str, colour: Style, message: &str, error: Option<&Error>) {
        let text = match self.0.log_format {
            LogFormat::Json => {
                let time = time::iso(chrono::Utc::now().timestamp_micros());
                let mut record = json!({ "time": time, "level": level, "message": message });
                if let Some(error) = error {
                    record["kind"] = json!(error.kind);
                    record["details"] = json!(error.details);
                    record["hint"] = json!(error.hint);
                }
                harmless(&secrets::scrub_json(record).to_string()).into_owned()
            }
            LogFormat::Text => {
                let label = colour.bold().for_stderr().apply_to(format!("{level}:"));
                let mut text = format!("{label} {}", harmless_lines(message, "  "));
                for detail in error.iter().flat_map(|error| &error.details) {
                    text += &format!("\n  {}", harmless(detail));
                }
                if let Some(hint) = error.and_then(|error| error.hint.as_ref()) {
                    text += &format!("\n{} {}", style("hint:").cyan().bold().for_stderr(), harmless_lines(hint, "  "));
                }
                secrets::scrub(&text).into_owned()
            }
        };
        // With stderr gone there is nowhere left to report to.
        let write = || _ = io::stderr().write_all(format!("{text}\n").as_bytes());
        match &*self.0.bar.lock() {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    /// The bar draws itself only on a terminal.
    fn start_progress(&self, task: &str, total: u64) {
        if self.0.quiet || self.0.log_format == LogFormat::Json {
            return;
        }
        self.clear_progress();
        let look = ProgressStyle::with_template("{bar:24.cyan} {percent:>3}% {elapsed:>3} {wide_msg}");
        let bar = ProgressBar::new(total).with_style(look.expect("the template is valid"));
        *self.0.bar.lock() = Some(bar.with_message(harmless(&secrets::scrub(task)).into_owned()));
    }

    fn clear_progress(&self) {
        if let Some(bar) = self.0.bar.lock().take() {
            bar.finish_and_clear();
        }
    }
}
