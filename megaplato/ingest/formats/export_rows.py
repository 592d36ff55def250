"""The exports that have a record for each message. Each is a row of data, which `exports.py` reads.

A row speaks of a record's values by selectors. PATH is a dotted path, as `containers/dotted.py` describes it.

PATH          the value there. As a condition, it holds if the record has that path
PATH=REGEX    the value, if the whole of it matches; or the first group of the match
PATH!=REGEX   as a condition, it holds if the value does not match

Where a tuple of selectors stands for one, the first that gives something counts.
"""

from dataclasses import dataclass, field

Selector = str | tuple[str, ...]


@dataclass(frozen=True)
class Export:
    """How to recognise an export, and where its messages have their fields."""

    name: str  # for --format
    signs: tuple[Selector, ...]  # conditions that all hold of one of its first records, and of no other format's
    # The fields are `text` or `html`, `speaker`, `thread`, `id`, `time` and `turn`. A message answers the one before,
    # unless it has the id of a message as its `quote`, that message's text as its `quoted_text`, or the id of the
    # message that opened its side thread as its `root`. With no `thread`, a file is one chat.
    columns: dict[str, Selector]
    records: str = ""  # the path of the list of messages, where something wraps them
    replies: str = ""  # the key under which a message may hold further ones
    notices: Selector = ()  # the condition for what nobody typed, or what was never sent
    media: Selector = ()  # the condition for a picture or a file whose text is only its name
    speakers: dict[str, Selector] = field(default_factory=dict)  # names, each with its condition. {} is the own name
    is_messenger: bool = True  # whether silences cut its chats by default
    is_in_order: bool = False  # whether the records are, so that a time in unknown words does no harm
    has_local_threads: bool = False  # whether another file may use the same `thread` for another chat
    has_spare_cells: bool = False  # whether a row of its CSV may go on beyond the header
    has_only_signs: bool = False  # whether a table with any further column is something else


_DISCORD_PEOPLE = "default|reply|0|19"  # older exports have the types' numbers
_DISCORD_NOTICES = (  # the CSV has no types, so only the exporter's wording shows a notice
    r"(?:Added|Removed) a recipient\.|Added .+ to the group\.|Removed .+ from the group\.|Left the group\."
    r"|Started a call that lasted [\d,.]+ minutes\.|Changed the channel (?:name: .+|name\.|icon\.)"
    r"|Pinned a message\.|Started a thread\.|Joined the server\."
)
_WECHAT_QUOTE = r"\n\[引用\](?:\([^)]*\))?[^:\n]*:"  # with its time and speaker. The quoted text follows
KAKAOTALK_MEDIA = (
    r"사진(?: \d+장)?|동영상|이모티콘|음성메시지|파일: .+|삭제된 메시지입니다\.|<(?:사진|동영상) 읽지 않음>"
    r"|Photo|\d+ photos|Video|Emoticons?|Voice Note|File: .+|This message has been deleted\."
)
KAKAOTALK_NOTICES = r".{1,300}님(?:이 들어왔습니다|이 나갔습니다|을 초대(?:했|하였)습니다|을 내보냈습니다)\."

EXPORTS = (
    Export(  # DiscordChatExporter's JSON
        "discord",
        records="messages",
        signs=("id", "timestamp", "content", ("author.name", "author.id"), (f"type={_DISCORD_PEOPLE}", "isPinned")),
        columns={
            "text": "content",
            "speaker": ("author.name", "author.id"),
            "thread": "../channel.id",
            "id": "id",
            "time": "timestamp",
            "quote": "reference.messageId",
        },
        notices=f"type!={_DISCORD_PEOPLE}",
    ),
    Export(  # and its CSV
        "discord",
        signs=("AuthorID", "Author", "Date", "Content", "Attachments"),
        columns={"text": "Content", "speaker": "Author", "time": "Date"},
        notices=f"Content={_DISCORD_NOTICES}",
    ),
    Export(
        "wechatmsg",
        signs=("StrContent", "Type", "IsSender", "CreateTime"),
        columns={
            "text": r"StrContent=(?:wxid_\w+:\n)?(.*)",
            "speaker": (r"StrContent=(wxid_\w+):\n.*", "Remark", "NickName", "Sender"),
            "thread": "TalkerId",
            "time": "CreateTime",
        },
        notices="Type=50|10000|10002",
        media="Type!=1",
        speakers={"me": "IsSender=1|true"},  # some versions name the other person in every row
        has_local_threads=True,
        has_spare_cells=True,  # version 0.2.6 writes one more cell than it names
    ),
    Export(  # WeChat, as PyWxDump exports it and WeClone reads it
        "pywxdump",
        signs=("type_name", "talker", "room_name", "msg", "CreateTime"),
        columns={
            "text": (f"msg=(.*?){_WECHAT_QUOTE}.*", "msg"),
            "speaker": "talker",
            "thread": "room_name",
            "time": "CreateTime",
            "quoted_text": f"msg=.*?{_WECHAT_QUOTE}(.*)",
        },
        notices="type_name=.*(?:通知|通话|拍一拍).*",
        media="type_name!=文本|引用回复|带有引用的文本消息",
    ),
    Export(  # iMessage and SMS
        "imazing",
        signs=("Chat Session", "Message Date", "Type", "Text"),
        columns={
            "text": "Text",
            "speaker": ("Sender Name", "Sender ID", "Chat Session"),
            "thread": "Chat Session",
            "time": "Message Date",
        },
        notices="Type!=incoming|outgoing",
        speakers={"me": "Type=outgoing"},
    ),
    Export(  # SMS Backup & Restore. One contact's number may be written in several ways
        "sms",
        signs=("address", "date", "contact_name", ("body", "msg_box")),
        columns={
            "text": ("body", "parts.part[ct:text/plain].text"),
            "speaker": (r"contact_name=(?!\(Unknown\))[^,]+", "addrs.addr[type:137].address", "address"),
            "thread": (r"contact_name=(?!.*\(Unknown\)).+", "address"),
            "time": "date",
        },
        notices=("type=[3-6]", "msg_box=[3-5]"),  # drafts, and messages that failed or still wait
        speakers={"me": ("type=2", "msg_box=2")},
    ),
    Export(  # its CSV, which has common names for columns
        "kakaotalk-csv",
        signs=(r"Date=\d{4}-\d\d-\d\d \d\d?:\d\d(?::\d\d)?", "User", "Message=.*[가-힣].*"),
        columns={"text": "Message", "speaker": "User", "time": "Date"},
        notices=f"Message={KAKAOTALK_NOTICES}",
        media=f"Message={KAKAOTALK_MEDIA}",
        has_only_signs=True,
    ),
    Export(  # from Takeout. An id is SPACE/TOPIC/MESSAGE, and a topic has the id of its first message
        "google-chat",
        records="messages",
        signs=("topic_id", "creator.name", "created_date"),
        columns={
            "text": "text",
            "speaker": "creator.name",
            "thread": "message_id=(.*?)/.*",
            "id": "message_id=.*/(.*)",
            "time": "created_date",
            "root": "topic_id",
        },
        notices="creator.user_type=bot",
        is_in_order=True,
    ),
    Export(  # from Microsoft Graph, or the admin's export. In a channel, each post has a thread of its own
        "teams",
        records="value",
        replies="replies",
        signs=("messageType", "createdDateTime", "body.contentType"),
        columns={
            "html": "body[contentType:html].content",
            "text": "body.content",
            "speaker": ("from.user.displayName", "from.user.id", "from.application.displayName"),
            "thread": ("chatId", "replyToId", "id"),
            "id": "id",
            "time": "createdDateTime",
            "quote": "attachments[contentType:messageReference].id",
            "root": "replyToId",
        },
        notices=("messageType!=message", "deletedDateTime=.+"),
    ),
    Export(  # Matrix. A reply may begin by quoting its parent
        "element",
        records="messages",
        signs=("origin_server_ts", "event_id", "sender", "type"),
        columns={
            "text": r"content.body=(?:> (?:\* )?<@.*?\n\n)?(.*)",
            "speaker": "sender",
            "thread": "room_id",
            "id": "event_id",
            "time": "origin_server_ts",
            "quote": "content.m.relates_to.m.in_reply_to.event_id",
            "root": "content.m.relates_to.event_id",
        },
        notices=("type!=m.room.message", "content.msgtype=m.notice", "content.m.relates_to.rel_type=m.replace"),
        media="content.msgtype!=m.text|m.emote",
    ),
    Export(
        "mattermost",
        records="posts.*",
        signs=("create_at", "user_id", "channel_id", "root_id", "message"),
        columns={
            "text": "message",
            "speaker": "user_id",
            "thread": "channel_id",
            "id": "id",
            "time": "create_at",
            "root": "root_id",
        },
        notices=("type=system_.*", r"delete_at=[1-9]\d*"),
    ),
    Export(  # a topic's JSON. The other types of post are notices and the staff's whispers
        "discourse",
        records="post_stream.posts",
        signs=("cooked", "post_number", "topic_id"),
        columns={
            "html": "cooked",
            "speaker": "username",
            "thread": "topic_id",
            "id": "post_number",
            "time": "created_at",
            "turn": "post_number",
            "quote": "reply_to_post_number",
        },
        notices=("post_type=[234]", "hidden=true", "user_deleted=true", "deleted_at=.+"),
        is_messenger=False,
    ),
    Export(  # tickets with their comments. One ticket's bare comments are read as a table
        "zendesk",
        records="comments",
        signs=("author_id", "body", "public", "created_at", "..=.+"),
        columns={"text": "body", "speaker": "author_id", "thread": ("../id", ".."), "id": "id", "time": "created_at"},
        is_messenger=False,
    ),
    Export(  # its first line has the chat's settings
        "sillytavern",
        signs=("mes", "is_user", "name"),
        columns={"text": "mes", "speaker": "name"},
        notices=("is_system=true", "name!=.+"),
        speakers={"user": "is_user=true", "assistant {}": "is_user!=true"},
    ),
)
