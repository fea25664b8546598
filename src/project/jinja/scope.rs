//! Rendering one node's templates, calling macros, and saying where a failure was.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use minijinja::value::{Kwargs, Object};
use minijinja::{ErrorKind, Value, context};
use parking_lot::Mutex;
use regex::Regex;

use super::bounds::bounded;
use super::phases::Phase;
use super::values::{Handle, from_yaml};
use super::{ENVIRONMENT, Jinja, STRICT_ENVIRONMENT, functions, has_jinja};
use crate::model::{Answer, Error, Question, Result};
use crate::project::files::{At, Text};
use crate::project::yaml::Yaml;

/// How deep macros and vars may call one another.
const MAX_DEPTH: usize = 30;
/// What follows a macro's definition, to call it.
const CALL: &str = "{{ __macro__(*__arguments__) }}";

pub struct Scope {
    pub jinja: Jinja,
    /// The node whose SQL is being rendered, if it is SQL.
    pub(super) this: Option<Handle>,
    /// The nodes that `ref` and `source` have named.
    pub parents: Mutex<Vec<usize>>,
    /// The node's config, with what `config` calls have set.
    pub config: Mutex<Yaml>,
    /// What `model` holds, apart from the config.
    pub model: Mutex<Value>,
    /// The outermost template, in which `config` calls are looked for to learn their lines.
    pub(super) template: Mutex<Text>,
    /// What `statement` has fetched, by name.
    pub(super) results: Mutex<HashMap<String, Value>>,
    phase: Phase,
    depends_on_phase: AtomicBool,
    unanswered: Mutex<Option<Question>>,
    depth: AtomicUsize,
}

/// The variables of one template: a node's, or one call of a macro.
#[derive(Clone)]
pub(super) struct Frame {
    pub scope: Arc<Scope>,
    pub package: Arc<str>,
    /// A macro's `__arguments__`, `varargs` and `kwargs`.
    locals: Value,
}

/// The value of `return(...)`, which leaves its macro as an error does.
#[derive(Debug)]
pub(super) struct Returned(pub Value);

impl std::fmt::Display for Returned {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("`return` is only for macros")
    }
}

impl std::error::Error for Returned {}

/// Carries one of our errors through minijinja.
pub(super) fn raise(error: impl std::error::Error + Send + Sync + 'static) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()).with_source(error)
}

impl Scope {
    /// For a setting's value.
    pub fn new(jinja: &Jinja, this: Option<Handle>) -> Arc<Self> {
        Self::in_phase(jinja, this, Phase::Setting)
    }

    pub(super) fn in_phase(jinja: &Jinja, this: Option<Handle>, phase: Phase) -> Arc<Self> {
        let (parents, config, model, template, results, depends_on_phase, unanswered, depth) = Default::default();
        let jinja = jinja.clone();
        Arc::new(Self {
            jinja,
            this,
            parents,
            config,
            model,
            template,
            results,
            phase,
            depends_on_phase,
            unanswered,
            depth,
        })
    }

    /// dbt's `execute`.
    pub(super) fn is_executing(&self) -> bool {
        self.depends_on_phase.store(true, Ordering::Relaxed);
        !matches!(self.phase, Phase::Parse)
    }

    pub(super) fn depends_on_phase(&self) -> bool {
        self.depends_on_phase.load(Ordering::Relaxed)
    }

    pub(super) fn is_setting(&self) -> bool {
        matches!(self.phase, Phase::Setting)
    }

    /// `None` while the template is only parsed.
    pub(super) fn ask(&self, question: Question) -> Result<Option<Answer>, minijinja::Error> {
        match &self.phase {
            _ if !self.is_executing() => Ok(None),
            Phase::Run(answers) if let Some(answer) = answers.get(&question) => Ok(Some(answer.clone())),
            _ => {
                self.unanswered.lock().get_or_insert(question);
                Err(raise(Error::config("only the SQL of a node can run queries or look at tables")))
            }
        }
    }

    pub(super) fn unanswered(&self) -> Option<Question> {
        self.unanswered.lock().clone()
    }

    /// Makes a node a parent, unless it is the one that is being rendered.
    pub(super) fn reads(&self, handle: &Handle) {
        if self.this.as_ref().is_none_or(|this| this.node != handle.node) {
            self.parents.lock().push(handle.node);
        }
    }

    fn frame(self: &Arc<Self>, package: &str, locals: Value) -> Value {
        Value::from_object(Frame { scope: self.clone(), package: package.into(), locals })
    }

    pub fn render(self: &Arc<Self>, template: &Text) -> Result<String> {
        *self.template.lock() = template.clone();
        self.render_text(&template.text, &template.at)
    }

    fn render_text(self: &Arc<Self>, text: &str, at: &At) -> Result<String> {
        let text = with_shifts(text);
        let text = with_checked_assignments(&text);
        let environment = if self.jinja.is_strict(at) { &STRICT_ENVIRONMENT } else { &ENVIRONMENT };
        let rendered = environment.render_str(&text, self.frame(&self.jinja.project, context! {}));
        rendered.map_err(|error| self.located(&error, &text, at))
    }

    /// The value of a piece of YAML text: that of its expression if it is nothing else, or else the rendered text.
    pub fn evaluate(self: &Arc<Self>, text: &str, at: &At) -> Result<Value> {
        if !has_jinja(text) {
            return Ok(Value::from(text));
        }
        let inner = text.trim().strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
        let Some(expression) = inner.filter(|inner| !has_jinja(inner) && inner.trim_matches(['-', '+']) == *inner)
        else {
            return self.deeper(|| self.render_text(text, at)).map(Value::from);
        };
        let value = self.deeper(|| {
            let compiled = ENVIRONMENT.compile_expression_owned(with_shifts(expression).into_owned());
            let value = compiled.and_then(|compiled| compiled.eval(self.frame(&self.jinja.project, context! {})));
            value.map_err(|error| self.located(&error, expression, at))
        })?;
        if value.is_undefined() && self.jinja.is_strict(at) {
            return Err(at.error(format!("`{}` is not defined", expression.trim())));
        }
        Ok(value)
    }

    /// Calls one of the project's macros with named arguments.
    pub fn call(self: &Arc<Self>, name: &str, arguments: Vec<(String, Value)>) -> Result<String> {
        self.call_positional(name, &[Kwargs::from_iter(arguments).into()])
    }

    pub fn call_positional(self: &Arc<Self>, name: &str, arguments: &[Value]) -> Result<String> {
        let value = self.call_macro(&self.jinja.project, name, arguments)?;
        Ok(if value.is_none() { String::new() } else { value.to_string() })
    }

    /// A test's argument, in which `ref('orders')` and the like need no braces.
    pub fn argument(self: &Arc<Self>, yaml: &Yaml) -> Result<Value> {
        from_yaml(yaml, &|text, at| match super::is_call_of(text, &["ref", "source", "var", "env_var"]) {
            true => self.evaluate(&format!("{{{{ {text} }}}}"), at),
            false => self.evaluate(text, at),
        })
    }

    /// Each call is a template of its own, so that `return` can end it and a broken macro harms only its callers.
    pub(super) fn call_macro(self: &Arc<Self>, package: &str, name: &str, arguments: &[Value]) -> Result<Value> {
        let (package, rest) =
            self.jinja.find_macro(package, name).ok_or_else(|| Error::config(format!("there is no macro `{name}`")))?;
        let text = format!("{{% macro __macro__{}{{% endmacro %}}{CALL}", with_shifts(&rest.text));
        let text = with_checked_assignments(&text);
        let too_large = |error| Error::config(format!("in a call of `{name}`, {}", describe(&error)));
        bounded(Value::from(arguments), None).map_err(too_large)?;
        self.deeper(|| {
            let error = match ENVIRONMENT.render_str(&text, self.frame(package, locals(&rest.text, arguments))) {
                Ok(rendered) => return bounded(Value::from(rendered), None).map_err(too_large),
                Err(error) => error,
            };
            let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
            match causes.find_map(|cause| cause.downcast_ref::<Returned>()) {
                Some(Returned(value)) => bounded(value.clone(), None).map_err(too_large),
                None if error.range().is_some_and(|range| range.start + CALL.len() >= text.len()) => {
                    Err(Error::config(format!("the call of `{name}` does not fit it: {}", describe(&error))))
                }
                None if package == super::BUILT_IN => Err(self.cause(&error, &text)),
                None => Err(self.located(&error, &text, &rest.at)),
            }
        })
    }

    fn deeper<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = match self.depth.fetch_add(1, Ordering::Relaxed) {
            MAX_DEPTH.. => Err(Error::config(format!("macros or vars call one another more than {MAX_DEPTH} deep"))),
            _ => work(),
        };
        self.depth.fetch_sub(1, Ordering::Relaxed);
        result
    }

    fn located(&self, error: &minijinja::Error, text: &str, start: &At) -> Error {
        let at = start.on_line(start.line + error.line().unwrap_or(1).saturating_sub(1));
        let cause = self.cause(error, text);
        if cause.message.contains(&format!("{at}: ")) { cause } else { cause.within(at) }
    }

    fn cause(&self, error: &minijinja::Error, text: &str) -> Error {
        Error::wrapped_in(error).unwrap_or_else(|| {
            let source = error.range().and_then(|range| text.get(range)).unwrap_or_default();
            match error.kind() {
                ErrorKind::UnknownFunction => {
                    let name = error.detail().and_then(|detail| detail.split(' ').next()).unwrap_or(source);
                    let names = self.jinja.packages.values().flat_map(|macros| macros.keys().map(String::as_str));
                    let names = names.chain(["ref", "source", "config", "var", "env_var"]);
                    let error = Error::config(format!("there is no macro `{name}`"));
                    crate::project::yaml_validation::suggest(error, name, names, "define it under `macros/`")
                }
                ErrorKind::UndefinedError | ErrorKind::UnknownMethod if !source.is_empty() => {
                    Error::config(format!("{}, in `{}`", describe(error), source.lines().next().unwrap_or_default()))
                        .hint("check the spelling; the macros of a package are read once `dbt deps` has installed it")
                }
                _ => Error::config(describe(error)),
            }
        })
    }
}

/// A macro that mentions `varargs` or `kwargs` finds in them the arguments that it does not declare.
fn locals(definition: &str, arguments: &[Value]) -> Value {
    let takes_more = definition.contains("varargs");
    let takes_more_named = definition.contains("kwargs");
    let declared = || {
        let signature = definition.split("%}").next()?;
        let listing = format!("{{% macro m{signature}%}}{{% endmacro %}}{{{{ m.arguments | join(' ') }}}}");
        ENVIRONMENT.render_str(&listing, context! {}).ok()
    };
    let Some(declared) = (takes_more || takes_more_named).then(declared).flatten() else {
        return context! { __arguments__ => Value::from(arguments) };
    };
    let declared: Vec<_> = declared.split_whitespace().collect();
    let (named, mut own): (Vec<_>, Vec<_>) = arguments.iter().cloned().partition(Value::is_kwargs);
    let varargs = if takes_more { own.split_off(declared.len().min(own.len())) } else { Vec::new() };
    let pairs = named.iter().flat_map(|map| {
        map.try_iter().into_iter().flatten().map(|key| (key.to_string(), map.get_item(&key).unwrap_or_default()))
    });
    let (kwargs, own_named): (Vec<_>, Vec<_>) =
        pairs.partition(|(name, _)| takes_more_named && !declared.contains(&name.as_str()));
    own.push(Kwargs::from_iter(own_named).into());
    context! { __arguments__ => own, varargs, kwargs => Value::from_pairs(kwargs) }
}

fn describe(error: &minijinja::Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), |detail| format!("{}: {detail}", error.kind()))
}

/// Turns `+ modules.datetime.timedelta(...)` into a filter.
fn with_shifts(text: &str) -> Cow<'_, str> {
    static SHIFT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?:\+|(-))(\s*)modules\.datetime\.timedelta\(").expect("the pattern is valid"));
    SHIFT.replace_all(text, "|${2}__shifted__(${1}1, ")
}

/// Checks the size of what each `set` stores, and makes the list in `{% set names = [...] %}` one that
/// `names.append(...)` can change.
fn with_checked_assignments(text: &str) -> Cow<'_, str> {
    static SET: LazyLock<Regex> = LazyLock::new(|| {
        let expression = r#"(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^%'"]|%[^}'"])*?"#;
        let raw = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw";
        Regex::new(&format!(r"(?s){raw}|(\{{%[-+]?\s*set\s+(\w+)(\.\w+)?\s*=\s*)({expression})(\s*[-+]?%\}})"))
            .expect("the pattern is valid")
    });
    if !text.contains("set") {
        return text.into();
    }
    SET.replace_all(text, |found: &regex::Captures| {
        let Some(value) = found.get(4).map(|value| value.as_str()) else { return found[0].to_owned() };
        let checked = match found.get(3) {
            Some(_) => format!("__bounded__(({value}), {})", &found[2]),
            None if value.starts_with(['[', '{']) || value.starts_with("dict(") => {
                format!("__changeable__(__bounded__(({value})))")
            }
            None => format!("__bounded__(({value}))"),
        };
        format!("{}{checked}{}", &found[1], &found[5])
    })
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.package)
    }
}

impl Object for Frame {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let local = self.locals.get_item(key).ok().filter(|value| !value.is_undefined());
        local.or_else(|| functions::lookup(self, key.as_str()?))
    }
}
