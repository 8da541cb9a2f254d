// Loaded before the official programs, which would otherwise listen on every interface. Giving
// `listen` a host would not do: it then binds later, and the suite reads the port at once.
const { prototype } = require("node:net").Server;
const bind = prototype._listen2;
if (!bind) throw new Error("this version of Node cannot be kept to loopback");

prototype._listen2 = function (_address, port, _family, ...rest) {
  bind.call(this, "127.0.0.1", port, 4, ...rest);
  console.log(`\nbound ${JSON.stringify(this.address())}`);
};
