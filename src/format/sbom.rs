//! An image's bill of materials, in SPDX 2.3, made from its lock.

use std::collections::BTreeMap;

use anyhow::Result;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::base::digest::Digest;
use crate::format::tree::EPOCH;
use crate::recipe::lock::{BUILT, Lock, Package};
use crate::recipe::spec::{Ecosystem, Variant};

/// Where an image carries it.
pub const PATH: &str = "usr/share/imgbuild/sbom.spdx.json";
pub const MEDIA_TYPE: &str = "application/spdx+json";

const IMAGE_ID: &str = "SPDXRef-Image";
const PURL_ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    ForBuild,
    Source,
    Base,
    Shipped,
}

/// It names no target, so that variants with the same packages have the same one.
pub fn spdx(name: &str, variant: &Variant, lock: &Lock) -> Result<Vec<u8>> {
    let mut parts: BTreeMap<(String, Digest), (Role, Value)> = BTreeMap::new();
    let mut add = |name: &str, digest, role: Role, fields| {
        let part = parts.entry((name.into(), digest)).or_insert((role, fields));
        part.0 = role.max(part.0);
    };
    let shipped = variant.shipped();
    for ecosystem in Ecosystem::ALL {
        for resolution in lock.resolutions(ecosystem) {
            let installs = resolution.installs.iter().map(|(layer, packages)| {
                (
                    if shipped.iter().any(|it| it.name == *layer) {
                        Role::Shipped
                    } else {
                        Role::ForBuild
                    },
                    packages,
                )
            });
            let for_builds =
                resolution.build_installs.values().map(|packages| (Role::ForBuild, packages));
            for (role, packages) in installs.chain(for_builds) {
                for package in packages {
                    add(&package.name, package.digest, role, package_fields(ecosystem, package));
                }
            }
        }
    }
    for source in &lock.sources {
        let origin = &source.origin;
        let repository =
            origin.ask.as_ref().and_then(|it| it.strip_prefix("git:")?.split(' ').next());
        let commit =
            repository.zip(origin.commit.as_ref()).map(|(it, commit)| format!("git+{it}@{commit}"));
        let address = origin
            .url
            .clone()
            .or(commit)
            .filter(|it| it.trim_start_matches("git+").starts_with("http"));
        let fields = json!({ "primaryPackagePurpose": "SOURCE", "downloadLocation": address });
        add(&source.name, source.digest, Role::Source, fields);
    }
    for image in &lock.images {
        add(
            &image.reference,
            image.digest,
            Role::Base,
            json!({ "primaryPackagePurpose": "CONTAINER" }),
        );
    }

    let mut packages =
        vec![element(IMAGE_ID, name, json!({ "primaryPackagePurpose": "CONTAINER" }))];
    let mut relationships = vec![relationship("SPDXRef-DOCUMENT", "DESCRIBES", IMAGE_ID)];
    for (number, ((name, digest), (role, mut fields))) in parts.into_iter().enumerate() {
        let id = format!("SPDXRef-Package-{number}");
        // A wheel that is built has no hash before that. Its source is listed with one.
        if lock
            .packages(Ecosystem::Pypi)
            .all(|package| package.digest != digest || package.repo != BUILT)
        {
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
    let identity = Digest::of(format!("{name}\n{lock}")).hex();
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
    (fields["SPDXID"], fields["name"], fields["filesAnalyzed"]) =
        (id.into(), name.into(), false.into());
    if fields["downloadLocation"].is_null() {
        fields["downloadLocation"] = "NOASSERTION".into();
    }
    fields
}

fn relationship(from: &str, kind: &str, to: &str) -> Value {
    json!({ "spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": to })
}
