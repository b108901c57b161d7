// A PLC on node-opcua's server, on loopback. Its argument is a JSON file with its settings.
// It prints a line of JSON when it listens, and one for each write.
const fs = require("node:fs");
require("node:os").hostname = () => "localhost"; // The library would look the real name up in DNS.
const opcua = require("node-opcua");

const { folder, port, rows, trusted } = JSON.parse(fs.readFileSync(process.argv[2]));
const READS_IN_A_STEP = 3;
const say = (message) => console.log(JSON.stringify(message));

async function main() {
  const pki = (name) => new opcua.OPCUACertificateManager({ rootFolder: `${folder}/${name}` });
  const certificates = pki("server");
  await certificates.initialize();
  await certificates.trustCertificate(fs.readFileSync(trusted));
  const server = new opcua.OPCUAServer({
    host: "127.0.0.1", // The default is every address.
    hostname: "127.0.0.1",
    port,
    registerServerMethod: opcua.RegisterServerMethod.HIDDEN, // No discovery server, and no mDNS.
    serverCertificateManager: certificates,
    userCertificateManager: pki("users"),
    securityPolicies: [opcua.SecurityPolicy.None, opcua.SecurityPolicy.Basic256Sha256],
    userManager: { isValidUser: (user, password) => user === "operator" && password === "secret" },
  });
  await server.initialize();

  const space = server.engine.addressSpace;
  const namespace = space.registerNamespace("urn:rlpipe:heater");
  const heater = namespace.addObject({ organizedBy: space.rootFolder.objects, browseName: "heater" });
  const held = { power: rows[0].power, remote: 0, heartbeat: 0 };
  let reads = 0;
  const step = () => Math.floor(reads / READS_IN_A_STEP);
  const now = () => new Date(Date.UTC(2026, 0, 1, 0, step()));

  function add(name, dataType, heldAs, get, set) {
    const value = {
      timestamped_get: () =>
        new opcua.DataValue({ value: { dataType: heldAs, value: get() }, sourceTimestamp: now() }),
    };
    if (set) {
      value.timestamped_set = (written, done) => {
        set(written.value.value);
        say({ step: step(), node: name, value: written.value.value });
        done(null, opcua.StatusCodes.Good);
      };
    }
    const accessLevel = set ? "CurrentRead | CurrentWrite" : "CurrentRead";
    const access = { accessLevel, userAccessLevel: accessLevel, minimumSamplingInterval: 1000 };
    namespace.addVariable({ componentOf: heater, nodeId: `s=${name}`, browseName: name, dataType, value, ...access });
  }

  for (const name of ["temp", "temp_sp", "ambient"]) {
    add(name, "Double", "Double", () => rows[step() % rows.length][name]);
  }
  add("power", "Double", "Double", () => held.power);
  add("enable", "Boolean", "Boolean", () => true);
  add("clock", "DateTime", "DateTime", now);
  const remote = (value) => (held.remote = value);
  add("remote_power", "Float", "Float", () => held.remote, remote);
  add("remote_integer", "Integer", "Int16", () => Math.round(held.remote), remote);
  add("remote_text", "String", "String", () => "", remote);
  add("heartbeat", "UInteger", "Byte", () => held.heartbeat, (value) => {
    held.heartbeat = value;
    held.power = held.remote;
  });
  // The plant's time passes with the client's scans, so nothing depends on the machine's speed.
  server.on("response", (response) => {
    if (response instanceof opcua.ReadResponse && response.results.length > 4) reads += 1;
  });

  await server.start();
  say({ certificate: server.certificateFile });
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
