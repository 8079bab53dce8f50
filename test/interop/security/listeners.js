'use strict';

// Which server Listeners are accepted. A row is [title, a change to a good one, ACK or our cause].
const { typed } = require('./shapes');

const ACK = 'ACK';
const ANY = { any: true };

const chainOf = listener => listener.filter_chains[0];
const managerOf = listener => chainOf(listener).filters[0].typed_config;
const tlsOf = listener => chainOf(listener).transport_socket.typed_config;
const setting = partOf => fields => listener => Object.assign(partOf(listener), fields);

const listener = setting(whole => whole);
const chain = setting(chainOf);
const manager = setting(managerOf);
const tls = setting(tlsOf);
const common = setting(whole => tlsOf(whole).common_tls_context);
const validation = setting(whole => tlsOf(whole).common_tls_context.validation_context);
const filter = (type, fields) => whole =>
  managerOf(whole).http_filters.unshift({
    name: 'first',
    typed_config: typed(`extensions.filters.http.${type}`, fields),
  });
const policy = fields =>
  filter('rbac.v3.RBAC', {
    rules: { policies: { only: { permissions: [ANY], principals: [ANY], ...fields } } },
  });
const permission = rule => policy({ permissions: [rule] });
const header = name => ({ header: { name, present_match: true } });
const secondChain = filter_chain_match => whole =>
  whole.filter_chains.push({ ...chainOf(whole), name: 'second', filter_chain_match });

module.exports = [
  ['a policy', policy(), ACK],
  ['a second chain', secondChain({ source_ports: [1] }), ACK],
  ['two chains that match alike', secondChain({}), /filter_chain/],
  ['a chain with no filter', chain({ filters: [] }), /filters/],
  ['a listener filter', listener({ listener_filters: [{ name: 'x' }] }), /listener_filters/],
  ['use_original_dst', listener({ use_original_dst: true }), /use_original_dst/],
  ['trusted hops', manager({ xff_num_trusted_hops: 1 }), /xff_num_trusted_hops/],
  ['a filter for clients', filter('stateful_session.v3.StatefulSession'), /http_filters/],
  ['require_sni', tls({ require_sni: true }), /require_sni/],
  ['strict stapling', tls({ ocsp_staple_policy: 'MUST_STAPLE' }), /ocsp_staple_policy/],
  ['no certificate', common({ tls_certificate_provider_instance: undefined }), /certificate/],
  [
    'an unknown provider',
    common({ tls_certificate_provider_instance: { instance_name: 'missing' } }),
    /missing/,
  ],
  ['a client certificate with no roots', common({ validation_context: undefined }), /validation/],
  ['a revocation list', validation({ crl: { inline_string: 'x' } }), /crl/],
  ['a condition', policy({ condition: { const_expr: { bool_value: true } } }), /condition/],
  ['a grpc- header', permission(header('grpc-timeout')), /grpc-/],
  ['a grpc- header, nested and in capitals', permission({ not_rule: header('GRPC-x') }), /grpc-/i],
  [':scheme', policy({ principals: [header(':scheme')] }), /:scheme/],
  ['an empty permission', permission({}), /permissions\[0\]/],
  ['an empty principal', policy({ principals: [{}] }), /principals\[0\]/],
  ['a bad address', permission({ destination_ip: { address_prefix: 'x' } }), /destination_ip/],
  ['a bad regex', permission({ url_path: { path: { safe_regex: { regex: '(' } } } }), /regex/],
];
