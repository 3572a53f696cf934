//! Signs and verifies images as cosign 3 does.
//!
//! A signature is a Sigstore bundle. It holds a DSSE envelope around an in-toto statement, which names
//! the manifest's digest. Keys are ECDSA on P-256.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair, ParsedPublicKey,
};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bstr::ByteSlice;
use crypto_secretbox::XSalsa20Poly1305;
use crypto_secretbox::aead::{Aead, KeyInit};
use serde_json::{Value, json};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;

pub const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const PREDICATE_TYPE: &str = "https://sigstore.dev/cosign/sign/v1";
const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
/// cosign looks for these annotations on a bundle's manifest.
pub const ANNOTATIONS: [(&str, &str); 2] = [
    ("dev.sigstore.bundle.content", "dsse-envelope"),
    ("dev.sigstore.bundle.predicateType", PREDICATE_TYPE),
];
/// The limit on scrypt's `N * r * p`. cosign's strongest setting is N = 2^17, which takes 128 MiB.
const MAX_SCRYPT_COST: u64 = 8 << 20;

pub struct PrivateKey(EcdsaKeyPair);
pub struct PublicKey(ParsedPublicKey);

impl PrivateKey {
    /// Parses a cosign key, which `password` decrypts, or an unencrypted OpenSSL key.
    pub fn parse(pem: &[u8], password: &str) -> Result<Self> {
        let der = match pem_blocks(pem).find(|(label, _)| label.ends_with("PRIVATE KEY")) {
            Some(("ENCRYPTED SIGSTORE PRIVATE KEY" | "ENCRYPTED COSIGN PRIVATE KEY", json)) => {
                decrypt_cosign_key(&json, password)?
            }
            Some(("PRIVATE KEY" | "EC PRIVATE KEY", der)) => der,
            _ => bail!(not_a_key("private")),
        };
        let key = EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_ASN1_SIGNING, &der);
        key.ok().map(Self).with_context(|| not_a_key("private"))
    }

    pub fn public(&self) -> PublicKey {
        let key = ParsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, self.0.public_key());
        PublicKey(key.expect("a P-256 key pair has a valid public key"))
    }

    /// Returns a bundle that signs `manifest`. Its bytes differ on each call, because the nonce is random.
    pub fn sign(&self, manifest: Digest) -> Result<Vec<u8>> {
        let statement = serde_json::to_vec(&json!({
            "_type": "https://in-toto.io/Statement/v1",
            "predicate": {},
            "predicateType": PREDICATE_TYPE,
            "subject": [{ "digest": { "sha256": manifest.hex() } }],
        }))?;
        let signature = self.0.sign(&SystemRandom::new(), &dsse_message(&statement))?;
        let hint = Digest::from_content(self.0.public_key().as_der()?.as_ref());
        Ok(serde_json::to_vec(&json!({
            "dsseEnvelope": {
                "payload": BASE64_STANDARD.encode(statement),
                "payloadType": PAYLOAD_TYPE,
                "signatures": [{ "sig": BASE64_STANDARD.encode(signature) }],
            },
            "mediaType": BUNDLE_TYPE,
            "verificationMaterial": { "publicKey": { "hint": BASE64_STANDARD.encode(hint.bytes()) } },
        }))?)
    }
}

impl PublicKey {
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let (_, der) = pem_blocks(pem).next().with_context(|| not_a_key("public"))?;
        let key = ParsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, der);
        key.ok().map(Self).with_context(|| not_a_key("public"))
    }

    /// Whether `bundle` is this key's signature of `manifest`. An attestation does not count as one.
    pub fn has_signed(&self, manifest: Digest, bundle: &[u8]) -> bool {
        let Some(statement) = self.verified_statement(bundle) else { return false };
        let Some(subjects) = statement["subject"].as_array() else { return false };
        statement["predicateType"] == PREDICATE_TYPE
            && subjects.iter().any(|subject| subject["digest"]["sha256"] == manifest.hex())
    }

    /// Returns the in-toto statement in `bundle`, if this key has signed it.
    fn verified_statement(&self, bundle: &[u8]) -> Option<Value> {
        let bundle: Value = serde_json::from_slice(bundle).ok()?;
        let envelope = &bundle["dsseEnvelope"];
        let payload = base64_field(&envelope["payload"])?;
        let message = dsse_message(&payload);
        let is_verified = envelope["signatures"]
            .as_array()?
            .iter()
            .filter_map(|signature| base64_field(&signature["sig"]))
            .any(|der| self.0.verify_sig(&message, &der).is_ok());
        if is_verified { serde_json::from_slice(&payload).ok() } else { None }
    }
}

/// Returns the label and the content of each well-formed PEM block.
fn pem_blocks(pem: &[u8]) -> impl Iterator<Item = (&str, Vec<u8>)> {
    pem.split_str("-----BEGIN ").skip(1).filter_map(|block| {
        let (label, rest) = block.split_once_str("-----")?;
        let (body, _) = rest.split_once_str("-----END ")?;
        let content = BASE64_STANDARD.decode(bstr::concat(body.fields())).ok()?;
        Some((label.to_str().ok()?, content))
    })
}

fn not_a_key(kind: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("it is not a {kind} P-256 key in PEM form")).hint(
        "`cosign generate-key-pair` makes a private key, cosign.key, and a public one, cosign.pub",
    )
}

/// DSSE signs the payload together with its type.
fn dsse_message(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload]
        .concat()
}

fn base64_field(value: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(value.as_str()?).ok()
}

/// cosign encrypts a key with XSalsa20-Poly1305, under a secret that scrypt derives from the password.
fn decrypt_cosign_key(json: &[u8], password: &str) -> Result<Vec<u8>> {
    let key: Value = serde_json::from_slice(json)?;
    let parameter = |name| key["kdf"]["params"][name].as_u64().filter(|&value| value > 0);
    let nonce =
        base64_field(&key["cipher"]["nonce"]).and_then(|nonce| <[u8; 24]>::try_from(nonce).ok());
    let (Some(n), Some(r), Some(p), Some(salt), Some(nonce), Some(ciphertext)) = (
        parameter("N"),
        parameter("r"),
        parameter("p"),
        base64_field(&key["kdf"]["salt"]),
        nonce,
        base64_field(&key["ciphertext"]),
    ) else {
        bail!(not_a_key("private"));
    };
    ensure!(n.saturating_mul(r).saturating_mul(p) <= MAX_SCRYPT_COST, not_a_key("private"));
    let cost = scrypt::Params::new(n.ilog2().try_into()?, r.try_into()?, p.try_into()?)
        .map_err(|error| anyhow!("{error}"))?;
    let mut secret = [0; 32];
    scrypt::scrypt(password.as_bytes(), &salt, &cost, &mut secret)
        .map_err(|error| anyhow!("{error}"))?;
    let der = XSalsa20Poly1305::new(&secret.into()).decrypt(&nonce.into(), ciphertext.as_slice());
    der.ok().with_context(|| {
        Diagnostic::bad_input("the password does not open it").hint("set `COSIGN_PASSWORD`")
    })
}
