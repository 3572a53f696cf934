//! The first half of every command on a spec: find it, lock it, and plan its steps.

use std::path::Path;

use anyhow::{Result, ensure};

use super::Context;
use super::build::{self, Build, CacheAddress};
use super::bundle::{self, UnpackedBundle};
use super::request::{BuildRequest, DEFAULT_OUT, file_name};
use super::resolve::{LockPolicy, Resolved, resolve};
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting;
use crate::image::named_spec::{default_image_name, is_spec_name};
use crate::recipe::spec::Selection;
use crate::storage::scratch::WorkFolder;
use crate::system::project::FoundSpec;

/// The repository, under the `registry` setting, that holds finished steps.
const TEAM_CACHE: &str = "imgbuild-cache";

/// A spec that has been found and locked. Its lock is not on disk until [`Self::save_lock`].
pub struct LockedSpec<'a> {
    context: &'a Context<'a>,
    /// The user's request, on top of what a bundle was made for.
    pub request: BuildRequest,
    /// What the images are called.
    pub name: String,
    /// Builds of this name share their history and their `--resume` folders, whatever `--set` they have.
    history_name: String,
    pub found: FoundSpec,
    pub resolved: Resolved,
    /// Holds a bundle's project for as long as it is used.
    _bundle_folder: Option<WorkFolder>,
}

impl<'a> LockedSpec<'a> {
    pub fn open(context: &'a Context<'a>, request: &BuildRequest) -> Result<Self> {
        let mut request = request.clone();
        let path = Path::new(&request.spec);
        // A bundle's name already stands for the overrides that it was made with.
        let overrides = request.overrides();
        let is_bundle = bundle::is_bundle(path) && !is_spec_name(&request.spec);
        let (found, default_name, bundle_folder) = if is_bundle {
            let UnpackedBundle { found, defaults, folder } = bundle::unpack(context, path)?;
            defaults.apply_to(&mut request)?;
            (found, defaults.name, Some(folder))
        } else {
            let found = FoundSpec::find(&request.spec)?;
            let name = found.spec.name.clone();
            (found, name, None)
        };
        let name = match &request.name {
            Some(name) => name.clone(),
            None => default_image_name(&default_name, &overrides, &request.out, context.observer)?,
        };
        let name = file_name(&name).map_err(Diagnostic::bad_input)?;
        let history_name = request.name.clone().unwrap_or(default_name);

        let policy = if request.locked { LockPolicy::Locked } else { LockPolicy::AsNeeded };
        let resolved = lock_variants(context, &found, &request, &name, policy)?;
        Ok(Self {
            context,
            request,
            name,
            history_name,
            found,
            resolved,
            _bundle_folder: bundle_folder,
        })
    }

    pub fn save_lock(&self) -> Result<()> {
        self.resolved.save(self.context)
    }

    pub fn plan(&self, options: build::Options) -> Result<Build<'_>> {
        let Self { context, request, name, history_name, found, .. } = self;
        let mut caches: Vec<CacheAddress> =
            request.caches.iter().map(|cache| cache.parse()).collect::<Result<_, _>>()?;
        caches.extend(context.config.team_repository(TEAM_CACHE)?.map(CacheAddress::Registry));
        ensure!(
            !options.writes_cache || !caches.is_empty(),
            Diagnostic::bad_input("there is no cache to write to")
                .hint("add `--cache REF`, or set `registry` in config.toml")
        );

        let mut shell_arguments = self.arguments();
        if options.resumes {
            shell_arguments.push("--resume".into());
        }
        let spec = format!("./{}", found.spec_in_project().display());
        let mut rebuild_arguments = vec![spec, "--name".into(), name.clone()];
        rebuild_arguments.extend(request.overrides().arguments());
        let origin =
            if found.bundle.is_some() { Path::new(&request.spec) } else { &found.lock_path };
        let naming = build::Naming {
            title: name.clone(),
            identity: format!("{} {history_name}", std::path::absolute(origin)?.display()),
            shell_arguments: shell_quoting::join_quoted(&shell_arguments),
            rebuild_arguments,
        };
        let options = build::Options { thin: request.thin.or(options.thin), ..options };
        Build::new(context, &self.resolved.variants, caches, options, naming)
    }

    /// The arguments with which another command selects the same spec and lock. They name no target.
    pub fn arguments(&self) -> Vec<String> {
        let request = &self.request;
        let mut arguments = vec![request.spec.clone()];
        arguments.extend(request.overrides().arguments());
        if let Some(name) = &request.name {
            arguments.extend(["--name".into(), name.clone()]);
        }
        if request.out.as_os_str() != DEFAULT_OUT {
            arguments.extend(["-o".into(), request.out.display().to_string()]);
        }
        arguments
    }
}

/// Locks the variants that `request` selects, and writes nothing.
pub fn lock_variants(
    context: &Context<'_>,
    found: &FoundSpec,
    request: &BuildRequest,
    name: &str,
    policy: LockPolicy<'_>,
) -> Result<Resolved> {
    let selection = Selection {
        targets: request.targets.clone(),
        variables: request.variables.clone(),
        without: request.without.clone(),
    };
    resolve(context, found, &selection, policy, (&request.out, name), &|locked, layer, known| {
        build::read_package_metadata(context, locked, layer, known)
    })
}
