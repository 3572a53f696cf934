//! Runs Debian's docker-registry on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::server::{Request, Server};
use super::{Project, Run};

/// The start of a script that gives podman and buildah a storage of their own.
pub const CONTAINERS: &str = r#"
echo '{"default": [{"type": "insecureAcceptAnything"}]}' > policy.json
printf '[engine]\nhelper_binaries_dir = ["%s"]\nevents_logger = "none"\n' "$(dirname "$(command -v podman)")/../lib/podman" > containers.conf
export CONTAINERS_CONF=$PWD/containers.conf
storage="--root $PWD/containers --runroot $PWD/run --storage-driver vfs"
flags="--signature-policy policy.json --tls-verify=false --quiet"
"#;

pub struct Registry {
    /// `HOST:PORT`
    pub address: String,
    /// This folder holds the registry's data, and `ca.crt` if it has TLS.
    pub folder: Project,
    process: Child,
}

impl Registry {
    pub fn start() -> Self {
        Self::spawn(Project::empty(), "", "")
    }

    /// Starts a registry with a certificate from a private CA. Its only user is `alice`, with the
    /// password `hunter2`.
    pub fn secure() -> Self {
        let folder = Project::empty();
        folder
            .sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
            $new -subj /CN=ca -keyout ca.key -out ca.crt
            $new -subj /CN=registry -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \\
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
            htpasswd -cbB users alice hunter2")
            .succeeds();
        Self::spawn(
            folder,
            ", tls: { certificate: tls.crt, key: tls.key }",
            "auth: { htpasswd: { realm: test, path: users } }",
        )
    }

    fn spawn(folder: Project, tls: &str, auth: &str) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let storage = format!(
            "storage: {{ filesystem: {{ rootdirectory: {}/data }} }}",
            folder.root.display()
        );
        folder.write(
            "config.yml",
            format!("version: 0.1\n{storage}\nhttp: {{ addr: '{address}'{tls} }}\n{auth}"),
        );
        let mut command = Command::new("docker-registry");
        command
            .args(["serve", "config.yml"])
            .current_dir(&folder.root)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut process = command.spawn().expect("docker-registry is installed by tests/run");
        while TcpStream::connect(&address).is_err() {
            assert!(process.try_wait().unwrap().is_none(), "the registry has ended");
            std::thread::sleep(Duration::from_millis(10));
        }
        Self { address, folder, process }
    }

    /// Returns the reference `docker://HOST:PORT/NAME`.
    pub fn docker(&self, name: &str) -> String {
        format!("docker://{}/{name}", self.address)
    }

    /// Starts a reverse proxy for the registry. `handler` gets each request, and a function that
    /// forwards it.
    pub fn behind(
        &self,
        handler: impl Fn(&Request, &dyn Fn() -> Vec<u8>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Server {
        let address = self.address.clone();
        Server::start(move |request, _| handler(request, &|| request.forward(&address)))
    }

    /// Starts a reverse proxy that only logs the requests.
    pub fn watched(&self) -> Server {
        self.behind(|_, forward| forward())
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
