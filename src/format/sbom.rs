//! An image's bill of materials, in SPDX 2.3, made from its lock.

use std::collections::BTreeMap;

use anyhow::Result;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::base::digest::Digest;
use crate::format::tree::EPOCH;
use crate::recipe::lock::{BUILT, Lock, Package, SourceOrigin};
use crate::recipe::spec::{Ecosystem, Variant};

/// The path of the bill of materials inside an image.
pub const PATH: &str = "usr/share/imgbuild/sbom.spdx.json";
pub const MEDIA_TYPE: &str = "application/spdx+json";

const IMAGE_ID: &str = "SPDXRef-Image";
const PURL_ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// How a component relates to the image. A component with several roles is listed with the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    ForBuild,
    Source,
    Base,
    Shipped,
}

struct Component {
    role: Role,
    /// The SPDX fields that depend on what kind of component it is.
    fields: Value,
}

/// Writes the SPDX document. It names no target, so variants with the same packages share one.
pub fn spdx(name: &str, variant: &Variant, lock: &Lock) -> Result<Vec<u8>> {
    let mut packages =
        vec![element(IMAGE_ID, name, json!({ "primaryPackagePurpose": "CONTAINER" }))];
    let mut relationships = vec![relationship("SPDXRef-DOCUMENT", "DESCRIBES", IMAGE_ID)];
    for (number, ((name, digest), component)) in components(variant, lock).into_iter().enumerate() {
        let Component { role, mut fields } = component;
        let id = format!("SPDXRef-Package-{number}");
        // The lock has no hash for a wheel that is yet to be built. Its source is listed with one.
        let is_built_wheel = lock
            .packages(Ecosystem::Pypi)
            .any(|package| package.digest == digest && package.repo == BUILT);
        if !is_built_wheel {
            fields["checksums"] = json!([{ "algorithm": "SHA256", "checksumValue": digest.hex() }]);
        }
        packages.push(element(&id, &name, fields));
        relationships.push(match role {
            Role::Shipped => relationship(IMAGE_ID, "CONTAINS", &id),
            Role::Base => relationship(IMAGE_ID, "DESCENDANT_OF", &id),
            Role::Source => relationship(IMAGE_ID, "GENERATED_FROM", &id),
            Role::ForBuild => relationship(&id, "BUILD_DEPENDENCY_OF", IMAGE_ID),
        });
    }
    let identity = Digest::from_content(format!("{name}\n{lock}")).hex();
    let mut document = json!({
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": name,
        "documentNamespace": format!("https://spdx.org/spdxdocs/imgbuild-{identity}"),
        "creationInfo": {
            "created": jiff::Timestamp::from_second(EPOCH.into())?,
            "creators": [concat!("Tool: imgbuild-", env!("CARGO_PKG_VERSION"))],
        },
        "packages": packages,
        "relationships": relationships,
    });
    document.sort_all_objects();
    Ok(serde_json::to_vec_pretty(&document)?)
}

/// Collects the packages, sources and base images in `lock`, by name and digest.
fn components(variant: &Variant, lock: &Lock) -> BTreeMap<(String, Digest), Component> {
    let mut components = BTreeMap::new();
    let mut add = |name: &str, digest, role: Role, fields| {
        let component =
            components.entry((name.into(), digest)).or_insert(Component { role, fields });
        component.role = role.max(component.role);
    };
    let shipped = variant.shipped();
    for ecosystem in Ecosystem::ALL {
        for resolution in lock.resolutions(ecosystem) {
            for (layer_name, packages) in &resolution.installs {
                let is_shipped = shipped.iter().any(|layer| layer.name == *layer_name);
                let role = if is_shipped { Role::Shipped } else { Role::ForBuild };
                for package in packages {
                    add(&package.name, package.digest, role, package_fields(ecosystem, package));
                }
            }
            for package in resolution.build_installs.values().flatten() {
                let fields = package_fields(ecosystem, package);
                add(&package.name, package.digest, Role::ForBuild, fields);
            }
        }
    }
    for source in &lock.sources {
        let location = download_location(&source.origin);
        let fields = json!({ "primaryPackagePurpose": "SOURCE", "downloadLocation": location });
        add(&source.name, source.digest, Role::Source, fields);
    }
    for image in &lock.images {
        let fields = json!({ "primaryPackagePurpose": "CONTAINER" });
        add(&image.reference, image.digest, Role::Base, fields);
    }
    components
}

/// Returns the address of a source, if it can be downloaded over HTTP.
fn download_location(origin: &SourceOrigin) -> Option<String> {
    let location = if let Some(url) = &origin.url {
        url.clone()
    } else {
        let repository = origin.git_repository()?;
        let commit = origin.commit.as_ref()?;
        format!("git+{repository}@{commit}")
    };
    location.trim_start_matches("git+").starts_with("http").then_some(location)
}

fn package_fields(ecosystem: Ecosystem, package: &Package) -> Value {
    let escape = |text: &str| utf8_percent_encode(text, PURL_ESCAPED).to_string();
    let name = escape(&package.name);
    let version = escape(&package.version);
    let purl = match ecosystem {
        Ecosystem::Deb => format!(
            "pkg:deb/{}/{name}@{version}",
            escape(package.repo.trim_end_matches("-security"))
        ),
        Ecosystem::Pypi => format!("pkg:pypi/{name}@{version}"),
        Ecosystem::Conda => format!("pkg:conda/{name}@{version}?channel={}", escape(&package.repo)),
    };
    json!({
        "versionInfo": package.version,
        "packageFileName": package.file_name(),
        "externalRefs": [{ "referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": purl }],
    })
}

fn element(id: &str, name: &str, mut fields: Value) -> Value {
    fields["SPDXID"] = id.into();
    fields["name"] = name.into();
    fields["filesAnalyzed"] = false.into();
    if fields["downloadLocation"].is_null() {
        fields["downloadLocation"] = "NOASSERTION".into();
    }
    fields
}

fn relationship(from: &str, kind: &str, to: &str) -> Value {
    json!({ "spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": to })
}
