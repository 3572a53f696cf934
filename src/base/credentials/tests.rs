use super::*;

#[test]
fn only_the_credential_is_masked() {
    for (text, expected) in [
        ("'https://me:pé@example.com/a@v1'", "'https://******@example.com/a@v1'"),
        ("git+https://abc@example.com/a", "git+https://***@example.com/a"),
        ("https://a.test/f?ref=1&private_token=ab", "https://a.test/f?ref=1&private_token=**"),
        ("https://a.test/f?X-Amz-Signature=ab#x", "https://a.test/f?X-Amz-Signature=**#x"),
        ("https://a.test/x7Kq2mZp9RtB4vNc/a", "https://a.test/****************/a"),
        ("https://a.test/t/ab-012345/main", "https://a.test/t/*********/main"),
    ] {
        assert_eq!(masked(text), expected);
    }
}

#[test]
fn ordinary_text_has_no_credentials() {
    for text in [
        "# see https://example.com/t/a-topic/1234567",
        "https://example.com/t/why-is-torch-2-4-1-slow-on-4090/1",
        "git+ssh://git@example.com/a/b@v0.3.0",
        "ssh://alice@example.com/a",
        "docker://debian:13@sha256:0123",
        "https://me:${TOKEN}@example.com/a?token=$TOKEN&tokenizer=bpe",
        "hf_transfer hf_hub_download_with_a_very_long_name_indeed",
    ] {
        assert!(!are_in(text), "{text}");
    }
}

#[test]
fn a_variable_is_judged_by_its_name_and_its_value() {
    for (name, value, is_secret) in [
        ("PGPASSWORD", "abc", true),
        ("hfToken", "abcdef", true),
        ("SERVICE_KEY", "x7Kq2mZp9RtB4vNc", true),
        ("SORT_KEY", "name", false),
        ("TOKENIZERS_PARALLELISM", "auto", false),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", false),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/run/key.json", false),
    ] {
        assert_eq!(are_in_variable(name, value), is_secret, "{name}");
    }
}

#[test]
fn a_token_in_a_path_is_told_from_a_name() {
    assert!(looks_random("x7Kq2mZp9RtB4vNc"));
    assert!(!looks_random("PyTorch2Nightly2024") && !looks_random("0123456789abcdef0123"));
}

const HEX: &str = "0123456789abcdef0123456789abcdef01234567";

#[test]
fn clone_addresses_forum_links_and_headings_are_ordinary() {
    for text in [
        "git+https://alice@example.com/team/repo.git",
        "https://my-company-research-2024@example.com/org/project/_git/repo",
        "# https://example.com/t/pep-668-2021/10302",
        "(https://example.com/t/cuda-12-4-550-54-14/281234/2?u=alice).",
        "https://example.com/t/cuda-12-4-550-54-14",
        "grep 'BEGIN PRIVATE KEY-----' /opt/env/lib/python3/certificates/server",
        "curl -H \"Authorization: Bearer $TOKEN\" # Bearer authentication",
    ] {
        assert!(!are_in(text), "{text}");
    }
    for text in [
        format!("https://{HEX}@example.com/a"),
        "https://example.com/t/ab-0123abcd-4567-89ab-cdef-0123456789ab".into(),
        format!("-----BEGIN {PRIVATE_KEY_MARK}\n{}\n", "MIIEvQ".repeat(10)),
    ] {
        assert!(are_in(&text), "{text}");
    }
}

#[test]
fn a_secret_may_look_like_a_hash_a_path_or_a_reference() {
    for (name, value) in [
        ("WANDB_KEY", HEX),
        ("AWS_SECRET_ACCESS_KEY", "/JalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
        ("PASSWORD", "$up3rSecret"),
        ("AUTH_HEADER", "Bearer eyJhbGciOiJub25lIn0"),
        ("token", "s3cret"),
    ] {
        assert!(are_in_variable(name, value), "{name}");
    }
}

#[test]
fn ordinary_variables_may_have_the_names_of_secrets() {
    for (name, value) in [
        ("eos_token", "EOS"),
        ("eos_token", "endoftext"),
        ("pad_token", "eos"),
        ("think_token", "<|think|>"),
        ("max_token", "512"),
        ("BYTES_PER_TOKEN", "2"),
        ("MOE_EXPERTS_PER_TOKEN", "8"),
        ("tiktoken", HEX),
        ("GOOGLE_APPLICATION_CREDENTIALS", "key.json"),
        ("OPENAI_API_KEY", "EMPTY"),
        ("PASSWORD", "$DB_PASSWORD"),
        ("CACHE_KEY", HEX),
        ("TORCH_COMPAT", HEX),
        ("vendor_key", &HEX.to_uppercase()),
    ] {
        assert!(!are_in_variable(name, value), "{name}");
    }
}

#[test]
fn a_command_may_handle_secrets_but_not_hold_one() {
    for command in [
        &format!("export WANDB_API_KEY={HEX}"),
        &format!("wandb login {HEX}"),
        &format!("tool --api-key {HEX}"),
        "PGPASSWORD='$up3r' psql",
        "--NotebookApp.token=letmein",
    ] {
        assert!(are_in_command(command), "{command}");
    }
    for command in [
        "export HF_TOKEN=$(cat /run/token) PASSWORD=\"$1\" API_KEY=`cat key` SECRET= tool",
        "jupyter lab --NotebookApp.token='' --ip=0.0.0.0 --ServerApp.password=\"\" --no-browser",
        "SECRET_KEY=dummy python manage.py check",
        "./configure --with-libsecret=system; cmake -DUSE_SECRET=OFF",
        "python -c 'load(token=tokenizer.eos_token, password=password)'",
        "echo 'Enter your password: now'; grep PASSWORD= settings",
        &format!("git checkout {HEX}; COMMIT={HEX} make"),
    ] {
        assert!(!are_in_command(command), "{command}");
    }
}
