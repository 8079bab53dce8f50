// A whole process that makes one call. It loads nothing else, since its start is what is measured.
const [contender, target] = process.argv.slice(2);
const grpc = require('@grpc/grpc-js');

if (contender === 'xds-mesh') require('xds-mesh').register();
if (contender === 'grpc-js-xds') require('@grpc/grpc-js-xds').register();

const options = { 'grpc.enable_http_proxy': 0 };
const client = new grpc.Client(target, grpc.credentials.createInsecure(), options);
client.makeUnaryRequest('/bench.Service/Call', Buffer.from, String, '', (error, answer) => {
  const at = Number(process.hrtime.bigint()) / 1e6;
  const rss = process.memoryUsage.rss();
  process.stdout.write(JSON.stringify({ at, rss, answer: answer ?? error.message }), process.exit);
});
