# The formats that are rows of data. rows.py says what each key means, and docs/architecture.md has an example.

exports:
  - name: discord  # DiscordChatExporter's JSON. Older exports have the types' numbers
    records: messages
    signs: [id, timestamp, content, [author.name, author.id], [type=default|reply|0|19, isPinned]]
    columns: {text: content, speaker: [author.name, author.id], id: id, time: timestamp,
      thread: ../channel.id, quote: reference.messageId}
    notices: type!=default|reply|0|19

  - name: discord  # Its CSV has no types, so only the exporter's wording shows a notice
    signs: [AuthorID, Author, Date, Content, Attachments]
    columns: {text: Content, speaker: Author, time: Date}
    notices:
      - Content=(?:Added|Removed) a recipient\.|Added .+ to the group\.|Removed .+ from the group\.|Left the group\.
      - 'Content=Started a call that lasted [\d,.]+ minutes\.|Changed the channel (?:name: .+|name\.|icon\.)'
      - Content=Pinned a message\.|Started a thread\.|Joined the server\.

  - name: wechatmsg  # In a group, a text begins with its sender
    signs: [StrContent, Type, IsSender, CreateTime]
    columns: {text: 'StrContent=(?:wxid_\w+:\n)?(.*)', thread: TalkerId, time: CreateTime,
      speaker: ['StrContent=(wxid_\w+):\n.*', Remark, NickName, Sender]}
    notices: Type=50|10000|10002
    media: Type!=1
    speakers: {me: IsSender=1|true}  # some versions name the other person in every row
    has_local_threads: true
    has_spare_cells: true  # version 0.2.6 writes one more cell than it names

  - name: pywxdump  # WeChat, as PyWxDump exports it and WeClone reads it
    signs: [type_name, talker, room_name, msg, CreateTime]
    columns: {text: ['msg=(.*?)<WECHAT_QUOTE>.*', msg], quoted_text: 'msg=.*?<WECHAT_QUOTE>(.*)',
      speaker: talker, thread: room_name, time: CreateTime}
    notices: type_name=.*(?:通知|通话|拍一拍).*
    media: type_name!=文本|引用回复|带有引用的文本消息

  - name: imazing  # iMessage and SMS
    signs: [Chat Session, Message Date, Type, Text]
    columns: {text: Text, speaker: [Sender Name, Sender ID, Chat Session], thread: Chat Session, time: Message Date}
    notices: [Type!=incoming|outgoing, Text=<TAPBACK>]
    speakers: {me: Type=outgoing}

  - name: sms  # SMS Backup & Restore. A chat goes by a number's last digits, since its beginning varies
    signs: [address, date, [body, msg_box], [contact_name, protocol]]
    columns:
      text: [body, 'parts.part[ct:text/plain].text']
      speaker: ['contact_name=(?!\(Unknown\)|null$)[^,]+', 'addrs.addr[type:137].address', address]
      thread: ['address=[^~]*(\d{3})\D?(\d{4})', address]
      time: date
    # Those types and boxes are drafts, and messages that failed or still wait.
    notices: ['type=[3-6]', 'msg_box=[3-5]', body=<TAPBACK>, 'parts.part[ct:text/plain].text=<TAPBACK>']
    speakers: {me: [type=2, msg_box=2]}

  - name: kakaotalk-csv  # Many tables have such columns, so it must also hold Korean
    signs: ['Date=\d{4}-\d\d-\d\d <TIME>', User, 'Message=.*[가-힣].*']
    columns: {text: Message, speaker: User, time: Date}
    notices: Message=<KAKAO_NOTICE>
    media: Message=<KAKAO_MEDIA>
    has_only_signs: true

  - name: google-chat  # From Takeout. An id is SPACE/TOPIC/MESSAGE, and a topic has the id of its first message
    records: messages
    signs: [topic_id, creator.name, created_date]
    columns: {text: text, speaker: creator.name, time: created_date, quoted_text: quoted_message_metadata.text,
      thread: 'message_id=(.*?)/.*', id: message_id=.*/(.*), root: topic_id}
    notices: [creator.user_type=bot, text=Updated room membership\.]
    is_in_order: true

  - name: teams  # From Microsoft Graph, or the admin's export. In a channel, each post has a thread of its own
    records: value
    replies: replies
    signs: [messageType, createdDateTime, body.contentType]
    columns: {html: 'body[contentType:html].content', text: body.content, time: createdDateTime,
      speaker: [from.user.displayName, from.user.id, from.application.displayName],
      thread: [chatId, replyToId, id], id: id, root: replyToId, quote: 'attachments[contentType:messageReference].id'}
    notices: [messageType!=message, deletedDateTime=.+]

  - name: element  # Matrix. A reply may begin by quoting its parent
    records: messages
    signs: [origin_server_ts, event_id, sender, type]
    columns: {text: 'content.body=(?:> (?:\* )?<@.*?\n\n)?(.*)', speaker: sender, time: origin_server_ts,
      thread: room_id, id: event_id, root: content.m.relates_to.event_id,
      quote: content.m.relates_to.m.in_reply_to.event_id}
    notices: [type!=m.room.message, content.msgtype=m.notice, content.m.relates_to.rel_type=m.replace]
    media: content.msgtype!=m.text|m.emote

  - name: mattermost
    records: posts.*
    signs: [create_at, user_id, channel_id, root_id, message]
    columns: {text: message, speaker: user_id, thread: channel_id, id: id, time: create_at, root: root_id}
    notices: [type=system_.*, 'delete_at=[1-9]\d*']

  - name: discourse  # A topic's JSON. The other types of post are notices and the staff's whispers
    records: post_stream.posts
    signs: [cooked, post_number, topic_id]
    columns: {html: cooked, speaker: username, time: created_at,
      thread: topic_id, id: post_number, turn: post_number, quote: reply_to_post_number}
    notices: ['post_type=[234]', hidden=true, user_deleted=true, deleted_at=.+]
    is_messenger: false

  - name: zendesk  # Tickets that hold their comments. One ticket's bare comments are read as a table
    records: comments
    signs: [author_id, body, public, created_at, ..=.+]
    columns: {text: body, speaker: author_id, thread: [../id, ..], id: id, time: created_at}
    is_messenger: false

  - name: sillytavern  # Its first line has the chat's settings, and no name
    signs: [mes, is_user, name]
    columns: {text: mes, speaker: name}
    notices: [is_system=true, name!=.+]
    speakers: {user: is_user=true, 'assistant {}': is_user!=true}

logs:
  - name: irc
    sign: ^<IRC_STAMP><IRC_NICK>
    openers: ['<IRC_STAMP>?<IRC_NICK>', '--- Day changed(?P<date>.*)', '<IRC_STAMP>?(?:===|---|-!-|\*|-->|<--|-\S+-\s)']
    has_long_entries: false

  - name: line
    sign: ^<LINE_DAY>\n<TIME>\t
    openers: ['(?P<stamp><TIME>)\t(?:(?P<speaker>[^\t\n]+)\t)?', '(?P<date><LINE_DAY>)$']
    not_typed: ['\A(?:\[[^\]\n]{1,20}\]|☎.*)\Z']  # [Photo] in any language, or a call
    quotes_long_texts: true

  - name: kakaotalk  # On a PC, where a notice has no time
    sign: ^-{9,} <KAKAO_DAY> -{9,}$
    openers:
      - '\[(?P<speaker>.{1,100}?)\] \[(?P<stamp><TIME>)\] ?'
      - -{9,} (?P<date><KAKAO_DAY>) -{9,}$
      - <KAKAO_NOTICE>|.{1,300} (?:joined|left) this chatroom\.
    not_typed: ['\A<KAKAO_MEDIA>\Z']

  - name: kakaotalk  # On a phone
    sign: '^<KAKAO_DATE> <TIME>, .+ :(?: |$)|\A.*카카오톡 대화$'
    openers:
      - '(?P<stamp><KAKAO_DATE> <TIME>)(?:, (?P<speaker>.{1,100}?) :(?: |$)|[,:] |$)'
      - (?=\w+day, |.*요일$)(?P<date><KAKAO_DAY>)$
    not_typed: ['\A<KAKAO_MEDIA>\Z']

  - name: qq
    sign: '\A消息记录（|^={60,}\n消息对象[:：]'
    openers:
      - '<DATE> <TIME> .*\(10{4,6}\)$'  # QQ's own number
      - '(?P<stamp><DATE> (?=\S*:\d\d:)<TIME>) ?(?:【.*?】)?(?P<speaker>.*?)(?:\(\d+\)|<\S+>)?$'
      - '(?P<chat>={60,}$|消息(?:分组|对象)[:：].*)'
    not_typed:
      - \[(?:图片|表情|动画表情|语音|视频|文件|闪照)\]
      - \A(?:\[(?:QQ红包|自动回复)\].*|.{1,40}撤回了一条消息|.{1,40}发送了一个窗口抖动。|对方已成功接收了你发送的.*)\Z

  - name: imessage  # imessage-exporter's text. A reply is indented under its parent, and comes again in its own place
    sign: '^<IMESSAGE_STAMP>(?: \(.+\))?\n[^:\n]+\n.'
    openers:
      - '(?P<stamp><IMESSAGE_STAMP>)(?: \(.+\))?$(?:\n(?P<speaker>.+))?'
      - <IMESSAGE_STAMP> .+ (?:the (?:conversation|group photo|chat background)|unsent a message|kept an audio message)
    not_typed:
      - (?s)^    <IMESSAGE_STAMP>.*
      - ^(?:Tapbacks|Reactions):$(?:\n+ *<WHO_TAPPED>$)*\n?  # a caption may follow those of its picture
      - '(?s)\A<IMESSAGE_STAMP>.*^Edited [^:\n]+: '  # the versions before the last
      - ^This message (?:responded to an earlier message\.|was deleted from the conversation!)$\n?
      - ^(?:Attachment missing!|(?:Started|Stopped) sharing location!|Sticker from .+)$\n?
      - ^Sent with (?:[A-Z]\w+ ?){1,2}$\n?  # an effect
      - ^(?:[/~].*/(?:Messages/Attachments|MobileSync)|attachments)/.+$\n?
      - ^(?:IMG_\d+|FullSizeRender|Audio Message|Screenshot \d{4}-.+|[\dA-F-]{36})\.\w+$\n?  # an attachment that was not found
      - (?s)\A<TAPBACK>\s*\Z

# In a row or in another pattern, <NAME> stands for one of these regular expressions.
patterns:
  TIME: '(?:[^\W\d]{2} ?)?\d\d?:\d\d(?::\d\d)?(?:\s?[AaPp]\.?[Mm]\.?)?'  # perhaps after a word such as 오전
  DATE: '\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}\.?'
  WORDED_DATE: '[A-Z][a-z]{2,8} \d\d?, \d{4}'
  IMESSAGE_STAMP: '<WORDED_DATE> +\d\d?:\d\d:\d\d\s[AP]M'
  # A line of imessage-exporter's list: "Loved by Ana", an emoji by Ana, or a sticker's path from Ana.
  WHO_TAPPED: '(?:Liked|Loved|Disliked|Laughed|Emphasized|Questioned|\d?\W{1,9}) by .+|(?:Sticker|(?:attachments|~)?/.+) from .+'
  # A tapback that came as an SMS: Liked “See you”. Android writes an emoji and "to", and may end with a hair space.
  TAPBACK: '(?-i:Liked|Loved|Disliked|Laughed at|Emphasi[sz]ed|Questioned|Removed an? [a-z ]+ from|<REACTED> to) <TAPPED>'
  REACTED: 'Reacted \S+|Reacted with a sticker|\W{1,9}'
  TAPPED: '(?:“(?:[^“”]|“[^“”]*”)*”|"[^"]*")\u200a?|an? (?:image|photo|movie|attachment|audio message|contact)'
  IRC_STAMP: '\[?(?P<stamp>(?:<DATE>[ T]|[A-Z][a-z]{2} \d\d )?\d\d?:\d\d)(?::\d\d)?(?:Z|[+-]\d\d:?\d\d)?\]?\s+'
  IRC_NICK: '<[ @+%~&]?(?P<speaker>[^\s<>]{1,40})>(?:\s|$)'
  LINE_DAY: '\w{1,4}[.,]{1,2} <DATE>(?: BE)?|<DATE>,? ?(?:[(（]\w{1,4}[)）]|\w{2,6}day|星期\w|\w요일)'
  KAKAO_DATE: '\d{4}년 \d\d?월 \d\d?일|\d{4}\. \d\d?\. \d\d?\.|<WORDED_DATE>(?: at|,)?'
  KAKAO_DAY: '(?:\w+day, )?<KAKAO_DATE>(?: \w요일)?'
  KAKAO_NOTICE: '.{1,300}님(?:이 들어왔습니다|이 나갔습니다|을 초대(?:했|하였)습니다|을 내보냈습니다|이 부?방장이 되었습니다)\.|<KAKAO_HIDDEN>'
  KAKAO_HIDDEN: '메시지가 삭제되었습니다\.|채팅방 관리자가 메시지를 가렸습니다\.'
  KAKAO_MEDIA: '사진(?: \d+장)?|동영상|이모티콘|음성메시지|파일: .+|삭제된 메시지입니다\.|<(?:사진|동영상) 읽지 않음>|<KAKAO_ENGLISH>'
  KAKAO_ENGLISH: 'Photo|\d+ photos|Video|Emoticons?|Voice Note|[\da-f]{64}\.\w+|File: .+|This message has been deleted\.'
  WECHAT_QUOTE: '\n\[引用\](?:\([^)]*\))?[^:\n]*:'  # with its time and speaker. The quoted text follows
