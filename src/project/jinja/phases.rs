//! Rendering a node's template as dbt does: once to parse it, and again to run it if it asks for anything.

use std::collections::HashMap;
use std::sync::Arc;

use minijinja::Value;

use super::Jinja;
use super::scope::Scope;
use super::values::Handle;
use crate::model::{Answer, Answerer, Error, Question, Result, Template};
use crate::project::files::Text;
use crate::project::yaml::Yaml;

/// Each answer renders the template again, so the work grows with the square of this.
const MAX_QUESTIONS: usize = 1000;

pub enum Phase {
    /// A setting, which is rendered once and can ask nothing.
    Setting,
    /// `execute` is false, and questions get no answers.
    Parse,
    /// A question that is not among these stops the template, to be answered before the next try.
    Run(HashMap<Question, Answer>),
}

pub type Render = Arc<dyn Fn(&Arc<Scope>) -> Result<String> + Send + Sync>;

impl Text {
    pub fn renderer(&self) -> Render {
        let template = self.clone();
        Arc::new(move |scope| scope.render(&template))
    }
}

/// A template, and all that it is rendered with.
#[derive(Clone)]
pub struct Job {
    pub jinja: Jinja,
    pub this: Option<Handle>,
    pub config: Yaml,
    pub model: Value,
    pub render: Render,
}

pub struct Rendered {
    /// With a `template`, this is only what parsing gave.
    pub sql: Result<String>,
    pub template: Option<Template>,
    pub config: Yaml,
    pub parents: Vec<usize>,
}

impl Job {
    fn attempt(&self, phase: Phase) -> (Result<String>, Arc<Scope>) {
        let scope = Scope::in_phase(&self.jinja, self.this.clone(), phase);
        *scope.config.lock() = self.config.clone();
        *scope.model.lock() = self.model.clone();
        let sql = (self.render)(&scope).map(|sql| sql.trim().trim_end_matches(';').trim_end().to_owned());
        (sql, scope)
    }

    pub fn run(self) -> Rendered {
        let (sql, parsed) = self.attempt(Phase::Parse);
        let config = parsed.config.lock().clone();
        let mut rendered = Rendered { sql, template: None, config, parents: parsed.parents.lock().clone() };
        if rendered.sql.is_err() || !parsed.depends_on_phase() {
            return rendered;
        }
        let (sql, run) = self.attempt(Phase::Run(HashMap::new()));
        rendered.parents.extend(run.parents.lock().iter());
        match run.unanswered() {
            Some(_) => rendered.template = Some(Template(Arc::new(move |answer: Answerer| self.answered(answer)))),
            None => rendered.sql = sql,
        }
        rendered
    }

    fn answered(&self, answer: Answerer) -> Result<String> {
        let mut answers = HashMap::new();
        while answers.len() <= MAX_QUESTIONS {
            let (sql, scope) = self.attempt(Phase::Run(answers.clone()));
            let Some(question) = scope.unanswered() else { return sql };
            answers.insert(question.clone(), answer(&question)?);
        }
        Err(Error::config(format!("a template runs more than {MAX_QUESTIONS} queries")))
    }
}
