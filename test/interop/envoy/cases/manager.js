'use strict';

const { add, ask, direct, header, on, redirect } = require('../shapes');

const status = (op, default_value) => ({
  status_code_filter: { comparison: { op, value: { default_value, runtime_key: 'status' } } },
});
const offer = upgrade => ({ connection: 'upgrade', upgrade });
const many = count => Object.fromEntries(Array.from({ length: count }, (_, i) => [`x-${i}`, '1']));

module.exports = {
  'local replies': {
    manager: {
      local_reply_config: {
        body_format: {
          text_format_source: {
            inline_string:
              '%RESPONSE_CODE%: %LOCAL_REPLY_BODY% for %REQ(:path)% %REQ(x-a)%, 100%%\n',
          },
        },
        mappers: [
          {
            filter: { response_flag_filter: { flags: ['NR'] } },
            status_code: 410,
            body: { inline_string: 'say "gone"' },
            headers_to_add: [add('x-why', 'no route')],
            body_format_override: {
              json_format: {
                status: '%RESPONSE_CODE%',
                error: { text: '%LOCAL_REPLY_BODY%', at: ['path %REQ(:path)%', 1, true] },
                absent: '%REQ(x-a)%',
              },
            },
          },
          {
            filter: {
              and_filter: {
                filters: [
                  status('GE', 500),
                  { header_filter: { header: header('x-a', { exact: 'b' }) } },
                ],
              },
            },
            status_code: 200,
            body: { inline_string: 'sorry' },
          },
        ],
      },
    },
    routes: [
      direct('/broken', 500, 'broken'),
      redirect('/old', { path_redirect: '/a' }),
      on('/dead', 'dead'),
      on('/a'),
    ],
    requests: [
      ask('/a', 200),
      ask('/a', 503, { 'x-a': 'b' }, { steps: [{ status: 503 }] }),
      ask('/none', 410),
      ask('HEAD /none', 410),
      ask('/broken', 500),
      ask('/broken', 200, { 'x-a': 'b' }),
      ask('/dead', 200, { 'x-a': 'b' }),
      ask('/old', 301),
    ],
  },

  'what the connection manager adds': {
    manager: {
      add_user_agent: true,
      via: '1.1 edge',
      scheme_header_transformation: { scheme_to_overwrite: 'https' },
      common_http_protocol_options: { max_requests_per_connection: 1 },
    },
    routes: [redirect('/old', { path_redirect: '/a' }), on('/')],
    requests: [
      ask('/', 200),
      ask('/', 200, { 'user-agent': 'curl', via: '1.1 cdn' }),
      ask('/old', 301),
    ],
  },

  'the options of HTTP/1': {
    manager: {
      common_http_protocol_options: { max_headers_count: 10 },
      http_protocol_options: {
        allow_absolute_url: false,
        ignore_http_11_upgrade: [{ prefix: 'TLS/' }],
      },
    },
    routes: [on('/')],
    requests: [
      ask('/', 200, many(7)),
      ask('/', 431, many(8)),
      ask('http://shop.test/', 404),
      ask('/', 200, offer('TLS/1.2')),
      ask('/', 403, offer('TLS/1.2, websocket')),
    ],
  },
};
