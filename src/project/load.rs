//! Reading a project's files: the project file, `dbt_project.yml`, macros, SQL and properties.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::files::{self, At, Found, Text};
use super::jinja::{Jinja, blocks};
use super::node::Body;
use super::properties::Properties;
use super::yaml::{Data, Yaml};
use super::{Kind, Project, config_keys, dialect};
use crate::model::{Dialect, Error, Result};

impl Project {
    /// Reads the project file at `config` and the dbt files beside it. `vars` is the YAML map given to `--vars`.
    pub fn load(config: &Path, vars: Option<&str>) -> Result<Self> {
        Self::load_in(config, vars, None)
    }

    /// `dialect` takes the place of the project's own.
    pub(super) fn load_in(config: &Path, vars: Option<&str>, dialect: Option<Dialect>) -> Result<Self> {
        let Some(config) = std::path::absolute(config).ok().filter(|path| path.is_file()) else {
            return Err(Error::config(format!("there is no project file at `{}`", config.display()))
                .hint("pass `--config FILE`, or write one with `lakesnap init LOCATION`"));
        };
        let root = config.parent().unwrap_or(&config).to_owned();
        let mut settings = Yaml::parse(&Text::read(&root, &config)?)?;
        let mut dbt = dbt_file(&root, &root.join("dbt_project.yml"))?;

        let mut jinja = Jinja::default();
        jinja.profile = dbt.text("profile").map(Arc::from);
        jinja.project_file = settings.at.file.clone();
        jinja.vars = Arc::new(all_vars(&dbt, &dbt_file(&root, &root.join("vars.yml"))?, &settings, vars)?);
        if let Some(mut target) = settings.take("target") {
            config_keys::TARGET.conform(&mut target, &jinja)?;
            jinja.target = Arc::new(target);
        }
        config_keys::DBT_PROJECT.conform(&mut dbt, &jinja)?;
        config_keys::PROJECT_FILE.conform(&mut settings, &jinja)?;
        jinja.project = dbt.text("name").or(settings.text("name")).unwrap_or("lakesnap").into();
        let default = || match dbt.entries().next() {
            Some(_) => dialect::of_profile(&root, &jinja).unwrap_or(Dialect::Common),
            None => Dialect::Datafusion,
        };
        let dialect = dialect.or(settings.choice("dialect")).unwrap_or_else(default);
        jinja.sql = Arc::new(dialect::settings(&settings, dialect)?);

        let hooks = ["on-run-start", "on-run-end"].into_iter().filter(|hook| !dbt.list(hook).is_empty());
        let warnings = hooks.map(|hook| format!("{}: `{hook}` is not run", dbt.at_key(hook))).collect();
        let mut project = Self {
            selectors: dbt_file(&root, &root.join("selectors.yml")),
            root,
            config: config.clone(),
            given_vars: vars.map(str::to_owned),
            in_other_dialects: Default::default(),
            settings,
            dbt,
            jinja,
            nodes: Vec::new(),
            by_name: Default::default(),
            faults: Vec::new(),
            warnings,
            tables: Default::default(),
            doc_blocks: Default::default(),
        };
        project.read_macros()?;
        if ["", "default__"].iter().any(|prefix| project.jinja.has_macro(&format!("{prefix}snapshot_hash_arguments"))) {
            project
                .warnings
                .push("the macro `snapshot_hash_arguments` is not called: `dbt_scd_id` is always dbt's default".into());
        }
        let mut properties = vec![Properties { yaml: project.settings.clone(), folders: Vec::new() }];
        properties.extend(project.read_files(&config)?);
        project.add_properties(&properties)?;
        Ok(project)
    }

    /// The folders of a `*-paths` key.
    pub(super) fn folders(&self, key: &str, default: &str) -> Vec<PathBuf> {
        let names = match self.dbt.get(key) {
            Some(_) => self.dbt.strings(key),
            // Outside a dbt project, folders of these names are most likely something else.
            None if !self.is_dbt_project() && matches!(default, "seeds" | "tests" | "dbt_packages") => Vec::new(),
            None => vec![default.to_owned()],
        };
        names.iter().map(|name| PathBuf::from(files::resolve(&self.root, name))).unique().collect()
    }

    fn read_macros(&mut self) -> Result<()> {
        self.jinja.add_built_in_macros()?;
        let generic_tests = self.folders("test-paths", "tests").into_iter().map(|folder| folder.join("generic"));
        let own = self.folders("macro-paths", "macros").into_iter().chain(generic_tests);
        let mut folders: Vec<_> = own.map(|folder| (self.name().to_owned(), folder)).collect();
        for installed in self.folders("packages-install-path", "dbt_packages") {
            for package in
                std::fs::read_dir(installed).into_iter().flatten().flatten().map(|entry| entry.path()).sorted()
            {
                let own = dbt_file(&self.root, &package.join("dbt_project.yml")).unwrap_or_default();
                let name = own
                    .string("name")
                    .unwrap_or_else(|| package.file_name().unwrap_or_default().to_string_lossy().into_owned());
                let paths = |key, default: &str| {
                    if own.get(key).is_some() { own.strings(key) } else { vec![default.to_owned()] }
                };
                let tests = paths("test-paths", "tests").into_iter().map(|path| package.join(path).join("generic"));
                let macros = paths("macro-paths", "macros").into_iter().map(|path| package.join(path));
                folders.extend(macros.chain(tests).map(|folder| (name.clone(), folder)));
            }
        }
        let ignored = files::ignored(&self.root);
        for (package, folder) in folders {
            for file in files::below(&folder, &ignored)?.iter().filter(|file| file.extension == "sql") {
                let added = Text::read(&self.root, &file.path).and_then(|text| self.jinja.add_macros(&package, &text));
                self.warnings
                    .extend(added.err().map(|error| format!("{}; the file's macros may be missing", error.message)));
            }
        }
        Ok(())
    }

    /// Adds the nodes of SQL files and seeds, and returns the YAML files found among them.
    fn read_files(&mut self, project_file: &Path) -> Result<Vec<Properties>> {
        let mut seen = std::collections::HashSet::from([project_file.to_owned(), self.root.join("dbt_project.yml")]);
        let mut properties = Vec::new();
        let ignored = files::ignored(&self.root);
        for (kind, key, default) in [
            (Some(Kind::Snapshot), "snapshot-paths", "snapshots"),
            (Some(Kind::Model), "model-paths", "models"),
            (Some(Kind::Analysis), "analysis-paths", "analyses"),
            (Some(Kind::Seed), "seed-paths", "seeds"),
            (Some(Kind::Test), "test-paths", "tests"),
            (None, "macro-paths", "macros"),
        ] {
            for folder in self.folders(key, default) {
                for file in files::below(&folder, &ignored)? {
                    match kind {
                        _ if matches!(file.extension.as_str(), "yml" | "yaml") && seen.insert(file.path.clone()) => {
                            let yaml = self.read_properties(Text::read(&self.root, &file.path));
                            properties.push(Properties { yaml, folders: file.folders });
                        }
                        Some(kind) => {
                            if let Err(error) = self.read_file(kind, &file) {
                                let at = At { file: files::shown(&self.root, &file.path).into(), line: 0 };
                                self.add_broken(kind, &file.folders, &file.stem, at, error);
                            }
                        }
                        None => {}
                    }
                }
            }
        }
        Ok(properties)
    }

    fn read_file(&mut self, kind: Kind, Found { path, folders, stem, extension }: &Found) -> Result<()> {
        let mut folders = folders.clone();
        match (kind, extension.as_str()) {
            (Kind::Seed, "csv") => {
                let at = At { file: files::shown(&self.root, path).into(), line: 0 };
                self.add(kind, &folders, stem, at, Body::Files(path.to_string_lossy().into_owned()));
            }
            (Kind::Snapshot, "sql") => {
                let file = Text::read(&self.root, path)?;
                let blocks = blocks(&file)?;
                if blocks.is_empty() && !file.text.contains("snapshot") {
                    self.warnings.push(format!("{} holds no `{{% snapshot NAME %}}` block", file.at.file));
                }
                folders.push(stem.clone());
                for block in blocks.iter().filter(|block| block.kind == "snapshot") {
                    self.add(kind, &folders, &block.name, block.rest.at.clone(), Body::Sql(block.content()));
                }
            }
            (Kind::Test, _) if folders.first().is_some_and(|name| name == "generic" || name == "fixtures") => {}
            (Kind::Model | Kind::Analysis | Kind::Test, "sql") => {
                let file = Text::read(&self.root, path)?;
                if kind == Kind::Analysis {
                    folders.insert(0, "analysis".to_owned());
                }
                self.add(kind, &folders, stem, file.at.clone(), Body::Sql(file));
            }
            _ => {}
        }
        Ok(())
    }
}

/// One of dbt's YAML files, which is empty if it is not there.
fn dbt_file(root: &Path, path: &Path) -> Result<Yaml> {
    if path.is_file() { Yaml::parse_as_dbt(&Text::read(root, path)?) } else { Ok(Yaml::default()) }
}

/// Lowest first: `dbt_project.yml` and `vars.yml`, their vars under the project's name, the project file, and `--vars`.
fn all_vars(dbt: &Yaml, vars_file: &Yaml, settings: &Yaml, given: Option<&str>) -> Result<Yaml> {
    let at = At { file: "--vars".into(), line: 1 };
    let given = given.map(|text| Yaml::parse(&Text { at, text: text.to_owned() })).transpose()?;
    let of_dbt = [dbt, vars_file].into_iter().filter_map(|file| file.get("vars"));
    let scoped = of_dbt.clone().filter_map(|vars| vars.get(dbt.text("name")?)).filter(|vars| vars.is_map());
    let mut vars = Yaml::default();
    for level in of_dbt.chain(scoped).chain(settings.get("vars")).chain(&given) {
        // In `{a:1}` the whole pair is a name with no value. Packages have names such as `dbt_date:time_zone`.
        let lacks_space = |(name, value): (&String, &Yaml)| name.contains(':') && value.is_null();
        if !matches!(&level.data, Data::Map(map) if !map.iter().any(lacks_space)) {
            return Err(level.at.error("vars must be a YAML map").hint("write `{name: value}`, with the space"));
        }
        level.entries().for_each(|(name, value)| vars.set(name, value.clone()));
    }
    Ok(vars)
}
