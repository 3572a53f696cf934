//! Signatures as cosign 3 makes and reads them: a Sigstore bundle that holds a DSSE envelope, which
//! holds an in-toto statement that names the manifest's digest. Keys are ECDSA on P-256.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crypto_secretbox::XSalsa20Poly1305;
use crypto_secretbox::aead::{Aead, KeyInit};
use p256::ecdsa::signature::{Signer, Verifier};
use p256::ecdsa::{Signature, SigningKey, VerifyingKey};
use p256::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePublicKey};
use serde_json::{Value, json};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;

pub const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const PREDICATE_TYPE: &str = "https://sigstore.dev/cosign/sign/v1";
const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
/// What cosign looks for on a bundle's manifest.
pub const ANNOTATIONS: [(&str, &str); 2] = [
    ("dev.sigstore.bundle.content", "dsse-envelope"),
    ("dev.sigstore.bundle.predicateType", PREDICATE_TYPE),
];
/// cosign's strongest setting is 2^17, which takes 128 MiB.
const MAX_SCRYPT_COST: u64 = 8 << 20;

pub struct PrivateKey(SigningKey);
pub struct PublicKey(VerifyingKey);

impl PrivateKey {
    /// Reads a key of cosign's, which `password` opens, or an unencrypted one of OpenSSL's.
    pub fn parse(text: &[u8], password: &str) -> Result<Self> {
        let blocks = pem::parse_many(text).unwrap_or_default();
        let block = blocks.iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
        let key = match block.map(|block| (block.tag(), block.contents())) {
            Some(("ENCRYPTED SIGSTORE PRIVATE KEY" | "ENCRYPTED COSIGN PRIVATE KEY", sealed)) => {
                SigningKey::from_pkcs8_der(&unseal(sealed, password)?).ok()
            }
            Some(("PRIVATE KEY", der)) => SigningKey::from_pkcs8_der(der).ok(),
            Some(("EC PRIVATE KEY", der)) => {
                p256::SecretKey::from_sec1_der(der).ok().map(Into::into)
            }
            _ => None,
        };
        key.map(Self).with_context(|| not_a_key("private"))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(*self.0.verifying_key())
    }

    /// The bundle that vouches for `manifest`. The same key and digest always give the same bytes.
    pub fn sign(&self, manifest: Digest) -> Result<Vec<u8>> {
        let statement = serde_json::to_vec(&json!({
            "_type": "https://in-toto.io/Statement/v1",
            "predicate": {},
            "predicateType": PREDICATE_TYPE,
            "subject": [{ "digest": { "sha256": manifest.hex() } }],
        }))?;
        let signature: Signature = self.0.sign(&signed_bytes(&statement));
        let hint = Digest::of(self.0.verifying_key().to_public_key_der()?.as_bytes());
        Ok(serde_json::to_vec(&json!({
            "dsseEnvelope": {
                "payload": BASE64_STANDARD.encode(statement),
                "payloadType": PAYLOAD_TYPE,
                "signatures": [{ "sig": BASE64_STANDARD.encode(signature.to_der()) }],
            },
            "mediaType": BUNDLE_TYPE,
            "verificationMaterial": { "publicKey": { "hint": BASE64_STANDARD.encode(hint.bytes()) } },
        }))?)
    }
}

impl PublicKey {
    pub fn parse(text: &[u8]) -> Result<Self> {
        let key = pem::parse(text)
            .ok()
            .and_then(|it| VerifyingKey::from_public_key_der(it.contents()).ok());
        key.map(Self).with_context(|| not_a_key("public"))
    }

    /// Whether `bundle` is this key's signature of `manifest`. An attestation about it is not.
    pub fn has_signed(&self, manifest: Digest, bundle: &[u8]) -> bool {
        let check = || {
            let envelope = &serde_json::from_slice::<Value>(bundle).ok()?["dsseEnvelope"];
            let payload = decoded(&envelope["payload"])?;
            let mut signatures =
                envelope["signatures"].as_array()?.iter().filter_map(|it| decoded(&it["sig"]));
            signatures.find(|der| {
                Signature::from_der(der)
                    .is_ok_and(|it| self.0.verify(&signed_bytes(&payload), &it).is_ok())
            })?;
            let statement: Value = serde_json::from_slice(&payload).ok()?;
            let names_it = statement["subject"]
                .as_array()?
                .iter()
                .any(|it| it["digest"]["sha256"] == manifest.hex());
            Some(names_it && statement["predicateType"] == PREDICATE_TYPE)
        };
        check() == Some(true)
    }
}

fn not_a_key(kind: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("it is not a {kind} P-256 key in PEM form")).hint(
        "`cosign generate-key-pair` makes a private key, cosign.key, and a public one, cosign.pub",
    )
}

/// DSSE signs the payload together with its type.
fn signed_bytes(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload]
        .concat()
}

fn decoded(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str()?).ok()
}

/// cosign seals a key in a secret box, whose key comes from the password through scrypt.
fn unseal(sealed: &[u8], password: &str) -> Result<Vec<u8>> {
    let sealed: Value = serde_json::from_slice(sealed)?;
    let number = |name| sealed["kdf"]["params"][name].as_u64().filter(|&it| it > 0);
    let nonce =
        decoded(&sealed["cipher"]["nonce"]).and_then(|nonce| <[u8; 24]>::try_from(nonce).ok());
    let (Some(n), Some(r), Some(p), Some(salt), Some(nonce), Some(text)) = (
        number("N"),
        number("r"),
        number("p"),
        decoded(&sealed["kdf"]["salt"]),
        nonce,
        decoded(&sealed["ciphertext"]),
    ) else {
        bail!(not_a_key("private"));
    };
    ensure!(n.saturating_mul(r).saturating_mul(p) <= MAX_SCRYPT_COST, not_a_key("private"));
    let cost = scrypt::Params::new(n.ilog2().try_into()?, r.try_into()?, p.try_into()?);
    let mut key = [0; 32];
    scrypt::scrypt(
        password.as_bytes(),
        &salt,
        &cost.map_err(|error| anyhow!("{error}"))?,
        &mut key,
    )
    .map_err(|error| anyhow!("{error}"))?;
    let opened = XSalsa20Poly1305::new(&key.into()).decrypt(&nonce.into(), text.as_slice());
    opened.ok().with_context(|| {
        Diagnostic::bad_input("the password does not open it").hint("set `COSIGN_PASSWORD`")
    })
}
