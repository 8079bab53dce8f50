// Preloaded into the demo: its backends without TLS fail the twentieth call.
const { Server, status } = require('@grpc/grpc-js');

const { register } = Server.prototype;
let calls = 0;

Server.prototype.register = function (name, handler, serialize, deserialize, type) {
  const spoilt = (call, reply) =>
    !call.getAuthContext().sslPeerCertificate && ++calls === 20
      ? reply({ code: status.INTERNAL, details: 'spoilt by the test' })
      : handler(call, reply);
  return register.call(
    this,
    name,
    type === 'unary' ? spoilt : handler,
    serialize,
    deserialize,
    type,
  );
};
