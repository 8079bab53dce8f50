'use strict';

const { inspect } = require('node:util');
const t = require('tap');
const { validateDownstreamTls } = require('../../dist/resources/tls/tls');
const { RULES } = require('../../dist/resources/profile');
const { Validation } = require('../../dist/resources/validation');
const { encodeJson } = require('../../dist/wire/json');

const TYPE = 'envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext';
const certificate = key => ({
  tls_certificates: [{ certificate_chain: { inline_string: 'chain' }, private_key: key }],
});

function validate(common, rest, extra = []) {
  const bytes = encodeJson(TYPE, { common_tls_context: common, ...rest });
  const scope = { providers: new Map([['mesh', { plugin: 'file_watcher', files: {} }]]) };
  const check = new Validation({ rules: RULES.grpc, features: { trusted: false }, tls: scope });
  return validateDownstreamTls(Buffer.concat([bytes, Buffer.from(extra)]), scope, check);
}

t.test('a key is never printed, yet contexts that differ only by it can be told apart', async t => {
  const withKey = key => validate(certificate({ inline_string: key }));
  const tls = withKey('hunter2');
  t.equal(tls.identity.key.text.reveal(), 'hunter2');
  t.notMatch(JSON.stringify(tls) + inspect(tls, { depth: null, showHidden: true }), 'hunter2');
  t.equal(JSON.stringify(tls), JSON.stringify(withKey('hunter2')));
  t.not(JSON.stringify(tls), JSON.stringify(withKey('hunter3')));
});

t.test("a server's context names its providers, and refuses what would weaken it", async t => {
  const own = { tls_certificate_provider_instance: { instance_name: 'mesh' } };
  const roots = name => ({
    validation_context: { ca_certificate_provider_instance: { instance_name: name } },
  });
  const mutual = { require_client_certificate: true };
  t.match(validate({ ...own, ...roots('mesh') }, mutual), {
    identity: { kind: 'provider', instance: 'mesh' },
    trust: { roots: { kind: 'provider', instance: 'mesh' } },
    requiresClientCertificate: true,
  });
  t.throws(() => validate({}), /no certificate to serve/);
  t.throws(() => validate(own, mutual), /needs a validation context/);
  t.throws(() => validate({ ...own, ...roots('other') }), /not in the bootstrap's/);
  const system = { validation_context: { system_root_certs: {} } };
  t.throws(() => validate({ ...own, ...system }), /system_root_certs, which a server cannot/);
  t.throws(() => validate(own, { require_sni: true }), /require_sni/);
  t.throws(() => validate(own, {}, [0xf8, 0x01, 1]), /#31 is an unknown field/);
  t.throws(() => validate(certificate({ filename: 'key.pem' })), /needs trusted_xds_server/);
});
